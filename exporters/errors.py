class ExportError(Exception):
    """An export cannot be made. The message gives the value, what was expected and the fix."""
