"""Programs that show nbgrad at work. Run one as ``python -m nbgrad.examples.digits``."""
