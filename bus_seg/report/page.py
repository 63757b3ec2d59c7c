"""Rendering of self-contained HTML pages."""

import base64
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined


def encode_data_url(content: bytes, image_format: str) -> str:
    """Return a `data:` URL for an encoded image. `image_format` is "png" or "jpeg"."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def render_page(template: str, **variables: Any) -> bytes:
    """Render a file of `templates/` as UTF-8. Every variable is HTML-escaped."""
    loader = PackageLoader("bus_seg.report")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.get_template(template).render(**variables).encode()
