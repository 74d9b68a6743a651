"""Format JSON that follows RFC 8259, which has no NaN or Infinity."""

import json
from typing import Any


def format_strict_json(value: Any) -> str:
    """Format `value` with indentation, and with null for each non-finite float."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    return json.dumps(finite, indent=2)
