"""The distributions that well-known import names come from. No name is ever derived from an import name."""

from __future__ import annotations

# Many distributions share each of these, so it is never itself the name of the one that is wanted.
NAMESPACES = {"azure", "backports", "google", "google.cloud", "jaraco", "oslo", "ruamel", "zope"}

_RENAMED = {
    "attr": "attrs",
    "Bio": "biopython",
    "bs4": "beautifulsoup4",
    "Crypto": "pycryptodome",
    "cv2": "opencv-python-headless",
    "dateutil": "python-dateutil",
    "discord": "discord.py",
    "docx": "python-docx",
    "dotenv": "python-dotenv",
    "fitz": "pymupdf",
    "git": "GitPython",
    "google.oauth2": "google-auth",
    "google.protobuf": "protobuf",
    "googleapiclient": "google-api-python-client",
    "jwt": "PyJWT",
    "mpl_toolkits": "matplotlib",
    "OpenSSL": "pyOpenSSL",
    "opentelemetry.metrics": "opentelemetry-api",
    "opentelemetry.trace": "opentelemetry-api",
    "pdfminer": "pdfminer.six",
    "PIL": "pillow",
    "pptx": "python-pptx",
    "psycopg2": "psycopg2-binary",
    "serial": "pyserial",
    "skimage": "scikit-image",
    "sklearn": "scikit-learn",
    "wikipediaapi": "wikipedia-api",
    "yaml": "PyYAML",
}
# Each of these is in the distribution of the same name. A name with no dot needs no entry, and its submodules do.
_SAME_NAME = """
    altair astropy bokeh boto3 cryptography dask duckdb geopandas jax keras lightgbm lxml matplotlib networkx nltk
    numba numpy openpyxl pandas playwright plotly polars pyarrow pydantic pypdf rdkit reportlab requests rich scipy
    seaborn selenium shapely spacy sqlalchemy statsmodels sympy tensorflow torch torchvision tqdm transformers
    xarray xgboost
    azure.core azure.cosmos azure.identity azure.keyvault.secrets azure.storage.blob azure.storage.queue
    google.api_core google.auth google.genai google.generativeai google.cloud.bigquery google.cloud.firestore
    google.cloud.pubsub google.cloud.storage google.cloud.translate google.cloud.vision
    opentelemetry.exporter.otlp opentelemetry.sdk ruamel.yaml zope.interface
"""
_DISTRIBUTIONS = {name: name.replace(".", "-") for name in _SAME_NAME.split()} | _RENAMED


def known_distribution(module: str) -> str | None:
    """The distribution of the module, or of the nearest package above it, if that is a well-known one."""
    while module and module not in _DISTRIBUTIONS:
        module = module.rpartition(".")[0]
    return _DISTRIBUTIONS.get(module)
