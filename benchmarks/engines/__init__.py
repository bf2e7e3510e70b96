"""The plug-ins inside the real engines' schedulers."""
