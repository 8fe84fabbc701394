"""TFHE in exact integers, and the file format as docs/fhe-files.md gives it.

It shares no code with Inspan.
"""

import hashlib
import io
import json
import math

import numpy as np
import safetensors.numpy

TORUS = 1 << 32

TRUTH = {  # by the evaluator's names, for operands that count up in binary
    "copy": "01",
    "not_": "10",
    "and_": "0001",
    "nand": "1110",
    "or_": "0111",
    "nor": "1000",
    "xor": "0110",
    "xnor": "1001",
    "andny": "0100",
    "andyn": "0010",
    "orny": "1101",
    "oryn": "1011",
    "mux": "01010011",
    "majority": "00010111",
    "xor3": "01101001",
}


def arity(gate):
    return len(TRUTH[gate]).bit_length() - 1


def all_cases(gate):
    return np.indices((2,) * arity(gate)).reshape(arity(gate), -1).astype(bool)


def answer(gate, *operands):
    table = np.array([bit == "1" for bit in TRUTH[gate]]).reshape((2,) * arity(gate))
    return table[tuple(np.asarray(each, int) for each in operands)]


def dumps(thing):
    thing.save(buffer := io.BytesIO())
    return buffer.getvalue()


def unpack(content):
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return json.loads(header["__metadata__"]["inspan.fhe"]), safetensors.numpy.load(content)


def pack(description, tensors):
    """With a checksum that matches, whatever is in it."""
    description = {key: value for key, value in description.items() if key != "checksum"}
    text = json.dumps(description, sort_keys=True, separators=(",", ":")).encode()
    data = b"".join(tensors[name].tobytes() for name in sorted(tensors))
    description["checksum"] = hashlib.sha256(text + data).hexdigest()
    return safetensors.numpy.save(tensors, {"inspan.fhe": json.dumps(description)})


def masks(seed, purpose, *shape):
    size, block_bytes = 4 * math.prod(shape), 1 << 20
    label = b"inspan.fhe " + purpose + b"\0" + bytes.fromhex(seed)
    blocks = (
        hashlib.shake_128(label + block.to_bytes(8, "little")).digest(block_bytes)
        for block in range(size // block_bytes + 1)
    )
    return np.frombuffer(b"".join(blocks)[:size], "<u4").reshape(shape).astype(np.int64)


def secret_keys(secret):
    _, tensors = unpack(dumps(secret))
    return tensors["lwe_key"].astype(np.int64), tensors["glwe_key"].astype(np.int64)


def cloud_keys(cloud):
    """The bootstrap key [n, k + 1, level, k + 1, N] and the key switch key [level, kN, n + 1]."""
    description, tensors = unpack(dumps(cloud))
    glwe, lwe, seed = tensors["bootstrap_bodies"], tensors["key_switch_bodies"], description["seed"]
    n, polynomials, levels, size = glwe.shape
    glwe_masks = masks(seed, b"bootstrap", n, polynomials, levels, polynomials - 1, size)
    lwe_masks = masks(seed, b"key switch", *lwe.shape, n)
    return (
        np.concatenate([glwe_masks, glwe[..., None, :]], -2),
        np.concatenate([lwe_masks, lwe[..., None]], -1),
    )


def samples(bits):
    description, tensors = unpack(dumps(bits))
    if description["seed"] is None:
        return tensors["samples"].astype(np.int64)
    shape = bits.size, description["parameters"]["n"]
    return np.column_stack([masks(description["seed"], b"bits", *shape), tensors["bodies"]])


def centred(words):
    return (words + TORUS // 2) % TORUS - TORUS // 2


def errors(lwe_key, samples, messages):
    """As fractions of the torus."""
    return centred(samples[..., -1] - samples[..., :-1] @ lwe_key - messages) / TORUS


def product(left, right):
    """Modulo X^N + 1."""
    full = np.append(np.convolve(left, right), 0)
    return full[: len(left)] - full[len(left) :]


def digits(words, bits, levels):
    """The most significant first, by long division with carries."""
    rest, found = (words % TORUS + (TORUS >> bits * levels + 1)) >> 32 - bits * levels, []
    for _ in range(levels):
        found.append((rest + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1))
        rest = (rest - found[-1]) >> bits
    return np.array(found[::-1])


def rotated(polynomials, power):
    doubled = np.concatenate([polynomials, -polynomials], -1)
    return np.roll(doubled, power, -1)[..., : polynomials.shape[-1]]


def rotate(bootstrap_key, sample):
    _, polynomials, levels, _, size = bootstrap_key.shape
    powers = (sample % TORUS * 2 * size + TORUS // 2) // TORUS
    accumulator = np.zeros((polynomials, size), np.int64)
    accumulator[-1] = rotated(np.full(size, TORUS // 8), -powers[-1])
    for power, key in zip(powers[:-1], bootstrap_key, strict=True):
        change = digits(rotated(accumulator, power) - accumulator, 10, levels)
        for p, level, output in np.ndindex(key.shape[:3]):
            accumulator[output] += product(change[level, p], key[p, level, output])
        accumulator %= TORUS
    return accumulator


def bootstrap(keys, terms):
    accumulator = sum(rotate(keys[0], term) for term in terms)
    accumulator[-1, 0] += (len(terms) - 1) * TORUS // 8
    return switch_key(keys, accumulator)


def switch_key(keys, accumulator):
    mask = centred(rotated(accumulator[:-1, ::-1], 1) * -1).ravel()
    result = -np.einsum("lj,ljw->w", np.sign(mask) * digits(abs(mask), 3, 5), keys[1])
    result[-1] += accumulator[-1, 0]
    return centred(result)


def public_samples(public):
    """[k, k + 1, N]."""
    description, tensors = unpack(dumps(public))
    k, size = tensors["bodies"].shape
    key_masks = masks(description["seed"], b"public key", k, k, size)
    return np.concatenate([key_masks, tensors["bodies"][:, None]], 1)


def packed_samples(packed):
    """[sample, k + 1, N], with zeros where the file has ended."""
    description, tensors = unpack(dumps(packed))
    shape = description["parameters"]["k"] + 1, description["parameters"]["N"]
    bits = np.unpackbits(tensors["coefficients"], bitorder="little").reshape(-1, 12)
    words = bits @ (1 << np.arange(20, 32))
    return np.pad(words, (0, -len(words) % math.prod(shape))).reshape(-1, *shape)


def glwe_phases(glwe_key, samples):
    """[sample, N]."""
    return centred(np.array([body - sum(map(product, mask, glwe_key)) for *mask, body in samples]))
