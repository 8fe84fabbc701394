"""The file format of keys and ciphertexts, and writing files safely."""
