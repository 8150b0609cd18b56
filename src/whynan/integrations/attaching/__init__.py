"""`whynan run --watch`: finding an unchanged program's training, and watching it."""

from whynan.integrations.attaching.attachment import Attachment

__all__ = ["Attachment"]
