"""Makes the `inference` fixture available to this folder's tests."""

from tests.support.models import inference  # noqa: F401
