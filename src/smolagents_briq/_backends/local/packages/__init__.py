"""`LocalBackend(install_network=True)`: packages installed apart from the code, and cached for later sandboxes."""
