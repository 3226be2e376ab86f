"""The `arrays` source: NumPy, HDF5 and TIFF files, and arrays in memory."""
