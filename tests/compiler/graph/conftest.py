"""Makes the `inference` fixture available to the tests of the lowering."""

from tests.support.models import inference  # noqa: F401
