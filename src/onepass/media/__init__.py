"""Images and videos: open one to learn what the tower will see, and decode only what the caches lack."""

from onepass.media.decoding import decode
from onepass.media.frames import Frames, VideoInput
from onepass.media.images import Image, Letterbox, open_image
from onepass.media.limits import MediaLimits
from onepass.media.pictures import ImageInput
from onepass.media.videos import Video, open_video
from onepass.media.visual import Visual

__all__ = [
    "Frames",
    "Image",
    "ImageInput",
    "Letterbox",
    "MediaLimits",
    "Video",
    "VideoInput",
    "Visual",
    "decode",
    "open_image",
    "open_video",
]
