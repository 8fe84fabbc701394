"""The TFHE scheme on the host: ciphertexts, encryption, evaluation keys, gates and noise."""
