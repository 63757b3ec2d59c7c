"""Tables, figures and HTML pages, built from saved results and never from a model."""
