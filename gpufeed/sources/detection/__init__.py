"""The sources of images with boxes, and the file formats that describe those."""
