"""Print where this interpreter keeps itself and its packages, for the local backend to make readable."""

import json
import os
import site
import sys

if __name__ == "__main__":
    user_site = site.getusersitepackages() if site.ENABLE_USER_SITE else ""
    layout = {
        "version": sys.version_info[:2],
        "executable": sys.executable,
        "prefix": sys.prefix,
        "base_prefix": sys.base_prefix,
        "sites": site.getsitepackages(),
        "user_site": user_site if os.path.isdir(user_site) else "",
        "path": sys.path[1:],
    }
    print(json.dumps(layout))
