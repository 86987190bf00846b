"""The version of the Pillow that reads files here. Where versions differ, an export follows this one."""

import PIL

PILLOW_VERSION = tuple(int(part) for part in PIL.__version__.split(".")[:2])
