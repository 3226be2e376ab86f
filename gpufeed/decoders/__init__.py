"""Decoders turn a batch of image files into pixels: DALI, libjpeg-turbo and Pillow."""
