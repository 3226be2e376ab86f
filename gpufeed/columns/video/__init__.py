"""The column of videos, whose clips are loaded as the images of their frames."""
