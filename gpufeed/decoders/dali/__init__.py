"""Decoding, and the leading steps, in a DALI graph. DALI itself is imported by `graph` alone, when one is built."""
