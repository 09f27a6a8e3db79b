"""The one generation loop. It sees a model only as a `Runtime`."""
