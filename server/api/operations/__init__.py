"""Every operation, by area. Start with `holds`, a short module with commands and forms.

The first sentence of a module names its area in the reference.
"""
