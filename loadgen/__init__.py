"""The measuring instrument. Importing this package does not import Locust."""

__version__ = "0.1.0"
