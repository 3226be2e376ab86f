"""Video files, through PyAV: which frames one has, and their pixels."""
