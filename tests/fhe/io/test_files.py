import io
import json
import os
import pickle
import subprocess
import sys
import tracemalloc
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from inspan import OutOfMemoryError, fhe
from tests.fhe import oracle
from tests.fhe.pairs import SECURE, pair
from tests.fhe.permissions import ordinary_users_folder

pytestmark = pytest.mark.filterwarnings("ignore:.*key for tests")

STORED_BITS = np.array([[1, 1, 0, 1], [1, 0, 1, 1]], bool)
SMALL_FILES = [
    f"insecure-for-tests.{kind}" for kind in ("secret", "fresh", "computed", "fresh-integers")
]
SMALL_FILES += ["insecure-for-tests.public", "insecure-for-tests.contributed"]
SMALL_FILES += ["default.repeatable-secret"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=4,
)


@cache
def stored(name):
    (path,) = Path(__file__).parents[1].glob(f"version_*/{name}.safetensors")
    return path.read_bytes()


def with_header(content, change):
    length = int.from_bytes(content[:8], "little")
    change(header := json.loads(content[8 : 8 + length]))
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[8 + length :]


class Trickle(io.RawIOBase):
    """Like a socket: it cannot seek, and moves only a few bytes at a time."""

    def __init__(self):
        self.content = bytearray()

    def write(self, data):
        self.content += data[:100]
        return len(data[:100])

    def read(self, size):
        data, self.content = self.content[: min(size, 7)], self.content[min(size, 7) :]
        return bytes(data)


class TestVersion1:
    """These files never change: every release must open them."""

    @pytest.mark.parametrize("name", ["default", "low-failure", "insecure-for-tests"])
    def test_secret_keys_and_bits(self, name):
        secret = fhe.load(stored(f"{name}.secret"), fhe.SecretKey)
        assert secret.parameters.name == name
        assert_array_equal(secret.decrypt(fhe.load(stored(f"{name}.fresh"))), STORED_BITS)
        assert_array_equal(
            secret.decrypt(fhe.load(stored(f"{name}.computed"))), ~STORED_BITS.all(0)
        )

    @pytest.mark.parametrize(("kind", "expected"), [("fresh", [-300, 7]), ("computed", [-299, 8])])
    def test_integers(self, kind, expected):
        secret = fhe.load(stored("insecure-for-tests.secret"))
        found = secret.decrypt(fhe.load(stored(f"insecure-for-tests.{kind}-integers")))
        np.testing.assert_array_equal(found, np.int16(expected), strict=True)

    def test_the_cloud_key(self):
        kinds = "secret", "cloud", "fresh"
        secret, cloud, bits = (fhe.load(stored(f"insecure-for-tests.{kind}")) for kind in kinds)
        assert_array_equal(secret.decrypt(fhe.Evaluator(cloud, "cpu").nand(*bits)), [0, 1, 1, 0])


@pytest.mark.parametrize("name", ["default", "low-failure", "insecure-for-tests"])
class TestVersion2:
    """These never change either. They belong to the secret keys of version 1."""

    def test_packed_arrays(self, name):
        secret = fhe.load(stored(f"{name}.secret"))
        contents = {
            "contributed": STORED_BITS.ravel()[:7],
            "packed": np.arange(-300, 300, 9, dtype=np.int16),
        }
        for kind, expected in contents.items():
            packed = fhe.load(stored(f"{name}.{kind}"), fhe.Packed)
            assert_array_equal(secret.decrypt(packed), expected, strict=True)
            assert oracle.dumps(packed) == stored(f"{name}.{kind}")

    def test_public_keys(self, name):
        secret, public = fhe.load(stored(f"{name}.secret")), fhe.load(stored(f"{name}.public"))
        assert_array_equal(secret.decrypt(public.encrypt(STORED_BITS)), STORED_BITS)
        assert oracle.dumps(public) == stored(f"{name}.public")


def test_stored_keys_pack_and_unpack():
    kinds = "secret", "cloud", "fresh", "contributed"
    secret, cloud, bits, packed = (fhe.load(stored(f"insecure-for-tests.{kind}")) for kind in kinds)
    for key in cloud, secret.cloud_key():
        vm = fhe.Evaluator(key, "cpu")
        assert secret.decrypt(vm.pack(vm.xor(vm.unpack(packed)[:4], bits[1]))).tolist() == [
            0,
            1,
            1,
            0,
        ]


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[1].glob("version_1/*")), ids=lambda p: p.stem
)
def test_what_version_1_can_hold_is_written_as_it_always_was(path):
    assert oracle.dumps(fhe.load(path)) == path.read_bytes()


def test_keys_made_from_a_seed_say_so():
    with pytest.warns(UserWarning, match="made from a seed") as caught:
        secret = fhe.load(stored("default.repeatable-secret"), fhe.SecretKey)
    assert caught[0].filename == __file__
    assert secret.key_id == "4e319f1c64c83be5ec9f27408a9fe303"  # DeterministicRNG(7)
    for key in secret, secret.public_key(), secret.cloud_key():
        with pytest.warns(UserWarning, match="made from a seed"):
            fhe.load(oracle.dumps(key), type(key))
    assert oracle.unpack(oracle.dumps(secret.encrypt(True)))[0]["version"] == 1


@pytest.mark.parametrize("parameters", SECURE)
def test_the_sizes_of_public_keys_and_packed_arrays(parameters):
    public = pair(parameters)[0].public_key()
    assert len(oracle.dumps(public)) < 16_000
    assert len(oracle.dumps(public.encrypt(np.zeros(10_000, np.uint8)))) < 520_000


def test_a_server_in_a_new_process(tmp_path, coins):
    (secret, cloud), plain = pair(fhe.DEFAULT), coins(2, 1000)
    cloud.save(tmp_path / "cloud")
    secret.encrypt(plain).save(str(tmp_path / "in"))
    assert (tmp_path / "cloud").stat().st_size < 15e6
    assert (tmp_path / "in").stat().st_size < 4 * plain.size + 1000
    server = """
from inspan import fhe
fhe.Evaluator(fhe.load("cloud"), "cpu").nand(*fhe.load("in")[:, -8:]).save("out")
"""
    subprocess.run([sys.executable, "-c", server], cwd=tmp_path, check=True)
    assert_array_equal(secret.decrypt(fhe.load(tmp_path / "out")), ~plain.all(0)[-8:])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,), (4, 5)])
def test_round_trips_of_views(shape, secret, vm, coins):
    plain = np.asarray(coins(*shape))
    for bits in secret.encrypt(plain), vm.copy(secret.encrypt(plain)):
        for view in lambda x: x, lambda x: x.T, lambda x: x.reshape(-1)[::-2], lambda x: x[None][0]:
            loaded = fhe.load(oracle.dumps(view(bits)))
            assert_array_equal(secret.decrypt(loaded), view(plain), strict=True)


def test_a_write_through_a_view_ends_the_seeded_form(secret):
    bits = secret.encrypt([True] * 4)
    before = bits.copy()
    bits[2:][0] = secret.encrypt(False)
    assert secret.decrypt(fhe.load(oracle.dumps(bits))).tolist() == [True, True, False, True]
    assert secret.decrypt(fhe.load(oracle.dumps(before))).all()
    assert oracle.unpack(oracle.dumps(before))[0]["seed"]


def test_several_things_through_one_stream(secret):
    stream = Trickle()
    for each in secret.encrypt([True, False]), secret:
        each.save(stream)
    bits = fhe.load(stream)
    assert fhe.load(stream).decrypt(bits).tolist() == [True, False]
    with pytest.raises(fhe.FileFormatError, match="empty"):
        fhe.load(stream)


class TestSaving:
    def test_a_secret_key_is_private_whatever_the_umask(self, secret, tmp_path):
        umask = os.umask(0)
        try:
            (tmp_path / "old").write_text("")
            secret.save(tmp_path / "old", overwrite=True)
            secret.save(tmp_path / "new")
            with (tmp_path / "opened").open("wb") as file:
                secret.save(file)
        finally:
            os.umask(umask)
        modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
        assert modes == {"old": 0o600, "new": 0o600, "opened": 0o600}

    @pytest.mark.parametrize("has_links", [True, False])
    def test_nothing_replaces_a_secret_key_unasked(
        self, has_links, secret, cloud, tmp_path, monkeypatch
    ):
        if not has_links:
            monkeypatch.setattr(os, "link", lambda *_: (_ for _ in ()).throw(PermissionError()))
        secret.save(tmp_path / "key")
        (tmp_path / "link").symlink_to("key")
        for each in pair(fhe.DEFAULT)[0], cloud, secret.encrypt(True):
            for name in "key", "link":
                with pytest.raises(FileExistsError, match=f"secret key.*{name}"):
                    each.save(tmp_path / name)
        assert (tmp_path / "key").read_bytes() == oracle.dumps(secret)
        assert sorted(path.name for path in tmp_path.iterdir()) == ["key", "link"]

    @pytest.mark.parametrize("fault", [OSError(28, "No space left"), KeyboardInterrupt()])
    def test_a_failure_keeps_the_old_file(self, fault, secret, tmp_path, monkeypatch):
        (tmp_path / "bits").write_text("old")
        monkeypatch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(fault))
        with pytest.raises(type(fault)):
            secret.encrypt(True).save(tmp_path / "bits")
        assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]

    def test_replacing_keeps_a_link_and_a_mode(self, secret, tmp_path):
        (tmp_path / "bits").touch(0o640)
        (tmp_path / "link").symlink_to("bits")
        secret.encrypt(True).save(tmp_path / "link")
        assert secret.decrypt(fhe.load(tmp_path / "bits"))
        assert (tmp_path / "bits").stat().st_mode & 0o777 == 0o640

    def test_a_read_only_file_stays(self, secret, cloud):
        with ordinary_users_folder() as folder:
            path, bits = folder / "kept", secret.encrypt(True)
            path.write_text("old")
            path.chmod(0o444)
            (folder / "link").symlink_to("kept")
            for save in cloud.save, bits.save, partial(secret.save, overwrite=True):
                for name in "kept", "link":
                    with pytest.raises(PermissionError, match=f"read-only.*{name}"):
                        save(folder / name)
            with pytest.raises(FileExistsError):
                secret.save(path)
            assert [each.read_text() for each in folder.iterdir()] == ["old"] * 2
            path.chmod(0o644)
            bits.save(path)
            assert path.read_bytes() == oracle.dumps(bits)

    def test_bad_places(self, secret, tmp_path):
        with pytest.raises(FileNotFoundError, match="No such folder"):
            secret.save(tmp_path / "missing" / "key")
        with pytest.raises(OSError, match="not a regular file"):
            secret.save(tmp_path, overwrite=True)
        with pytest.raises(IsADirectoryError):
            secret.save(f"{tmp_path}/new/")
        for use in secret.save, fhe.load:
            with pytest.raises(TypeError, match="opened with"):
                use(io.StringIO())


class TestRefusals:
    def test_the_wrong_kind(self):
        with pytest.raises(fhe.FileFormatError, match="expected cloud key, but found secret key"):
            fhe.load(stored("default.secret"), fhe.CloudKey)

    @pytest.mark.parametrize(
        ("change", "reason"),
        [
            ({"version": 3, "kind": "new"}, "version 3, but this Inspan reads up to 2. Upgrade"),
            ({"version": "1"}, "version is not a number"),
            ({"kind": "integers"}, "newer Inspan"),
            ({"dtype": "uint8"}, "newer Inspan"),
            ({"parameters": {"name": "default"}}, "parameters from a newer"),
            ({"shape": [1 << 40]}, "more bits than the limit"),
            ({"shape": [0, 1 << 70]}, "more bits than the limit"),
            ({"shape": [-2, -4]}, "no valid shape"),
            ({"shape": [9]}, "tensors do not match"),
            ({"key_id": "[red]\x1b"}, "no valid key id"),
            ({"key_id": None}, "no valid key id"),
            ({"seed": "00"}, "no valid seed"),
        ],
    )
    def test_descriptions(self, change, reason):
        description, tensors = oracle.unpack(stored("default.fresh"))
        with pytest.raises(fhe.FileFormatError, match=reason):
            fhe.load(oracle.pack(description | change, tensors))

    @pytest.mark.parametrize(
        ("content", "reason"),
        [
            (b"", "empty"),
            (b"hello, this is text", "not a key or ciphertext of Inspan"),
            (b"\xff" * 8, "absurdly long header"),
            (b"\x02" + bytes(7) + b"{}", "not a key or ciphertext of Inspan"),
            (b"\x00\xf0" + bytes(6) + b"[" * 0xF000, "not a key or ciphertext of Inspan"),
        ],
        ids=range(5),
    )
    def test_other_files(self, content, reason, tmp_path):
        (tmp_path / "file").write_bytes(content)
        with pytest.raises(fhe.FileFormatError, match=f"file' .*{reason}"):
            fhe.load(tmp_path / "file")

    @pytest.mark.parametrize("protocol", range(2, 6))
    def test_nufhes_pickles_are_known_but_never_opened(self, protocol, tmp_path):
        class Witness:
            def __reduce__(self):
                return Path.touch, (tmp_path / "opened",)

        with pytest.raises(fhe.FileFormatError, match=r"pickle.*Decrypt the data with nuFHE"):
            fhe.load(pickle.dumps(Witness(), protocol))
        assert not (tmp_path / "opened").exists()

    @pytest.mark.parametrize("count", [10_000, 1 << 31])
    def test_an_absurd_claim_allocates_nothing(self, count):
        def inflate(header):
            description = json.loads(header["__metadata__"]["inspan.fhe"]) | {"shape": [count]}
            header["__metadata__"]["inspan.fhe"] = json.dumps(description)
            header["samples"]["shape"][0] = count

        content = with_header(stored("default.computed"), inflate)
        tracemalloc.start()
        with pytest.raises(fhe.FileFormatError, match="cut short"):
            fhe.load(content)
        with pytest.raises((fhe.FileFormatError, OutOfMemoryError), match=r"cut short|on the host"):
            fhe.load(io.BytesIO(content))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1 << 20

    @pytest.mark.parametrize(
        ("name", "change", "reason"),
        [
            ("computed", {"key_id": None}, "have masks, but it has no key id"),
            ("computed-integers", {"key_id": None}, "have masks, but it has no key id"),
            ("fresh-integers", {"key_id": None}, "no valid key id"),
            ("secret", {"key_id": None}, "no valid key id"),
            ("cloud", {"key_id": None}, "no valid key id"),
            ("secret", {"seed": "00" * 32}, "no valid seed"),
            ("secret", {"shape": [2]}, "no valid shape"),
            ("cloud", {"shape": [2]}, "no valid shape"),
            ("secret", {"repeatable": True}, "version 1 cannot hold"),
            ("secret", {"repeatable": False, "version": 2}, "newer Inspan"),
            ("fresh", {"repeatable": True, "version": 2}, "newer Inspan"),
            ("public", {"version": 1}, "version 1 cannot hold"),
            ("public", {"seed": None}, "no valid seed"),
            ("public", {"key_id": None}, "no valid key id"),
            ("public", {"shape": [2]}, "no valid shape"),
            ("public", {"dtype": "bool"}, "newer Inspan"),
            ("packed", {"version": 1}, "version 1 cannot hold"),
            ("packed", {"seed": "00" * 32}, "no valid seed"),
            ("packed", {"key_id": None}, "no valid key id"),
            ("packed", {"dtype": "float16"}, "newer Inspan"),
            ("packed", {"dtype": "int32"}, "tensors do not match"),
            ("packed", {"shape": [1 << 26]}, "tensors do not match"),
            ("packed", {"shape": [1 << 28]}, "more bits than the limit"),
        ],
    )
    def test_fields_that_contradict_the_contents(self, name, change, reason):
        description, tensors = oracle.unpack(stored(f"insecure-for-tests.{name}"))
        with pytest.raises(fhe.FileFormatError, match=reason):
            fhe.load(oracle.pack(description | change, tensors))

    def test_only_bits_with_no_mask_at_all_may_lack_a_key_id(self, vm):
        description, tensors = oracle.unpack(oracle.dumps(vm.constant([True, False])))
        description["key_id"], any_key = None, fhe.load(stored("insecure-for-tests.secret"))
        assert any_key.decrypt(fhe.load(oracle.pack(description, tensors))).tolist() == [1, 0]
        tensors["samples"][-1, -2] = 1
        with pytest.raises(fhe.FileFormatError, match="no key id"):
            fhe.load(oracle.pack(description, tensors))

    @pytest.mark.parametrize("field", ["key_id", "seed"])
    def test_a_missing_field_is_not_taken_for_null(self, field, vm):
        description, tensors = oracle.unpack(oracle.dumps(vm.constant(True)))
        del description[field]
        with pytest.raises(fhe.FileFormatError, match="damaged"):
            fhe.load(oracle.pack(description, tensors))

    @pytest.mark.parametrize("tensor", ["lwe_key", "glwe_key"])
    @pytest.mark.parametrize(("value", "reason"), [(2, "not binary"), (0, "all zeros")])
    def test_a_secret_key_that_keygen_never_makes(self, tensor, value, reason):
        description, tensors = oracle.unpack(stored("default.secret"))
        tensors[tensor][...] = value
        with pytest.raises(fhe.FileFormatError, match=reason):
            fhe.load(oracle.pack(description, tensors))


@pytest.mark.parametrize("name", SMALL_FILES)
class TestFuzzing:
    def test_every_cut_and_an_addition(self, name):
        content = stored(name)
        for size in range(1, len(content)):
            with pytest.raises(fhe.FileFormatError, match="cut short"):
                fhe.load(io.BytesIO(content[:size]))
        with pytest.raises(fhe.FileFormatError, match="extra bytes"):
            fhe.load(content + b"\n")

    def test_every_flipped_bit(self, name):
        content = stored(name)
        for place, bit in np.ndindex(len(content), 8):
            altered = bytearray(content)
            altered[place] ^= 1 << bit
            assert_refused_or_unchanged(bytes(altered), content)

    @settings(max_examples=300)
    @given(data=st.data(), insertion=st.binary(max_size=6))
    def test_splices(self, name, data, insertion):
        content = stored(name)
        begin = data.draw(st.integers(0, len(content)))
        end = begin + data.draw(st.sampled_from([0, 1, len(insertion)]))
        assert_refused_or_unchanged(content[:begin] + insertion + content[end:], content)

    @settings(max_examples=300)
    @given(data=st.data(), value=JSON)
    @pytest.mark.slow
    def test_headers_of_the_wrong_structure(self, name, data, value):
        def change(header):
            key = data.draw(st.sampled_from(sorted(header)))
            if field := data.draw(st.sampled_from([None, *header[key]])):
                header[key][field] = value
            else:
                header[key] = value

        assert_refused_or_unchanged(with_header(stored(name), change), stored(name))

    @settings(max_examples=300)
    @given(data=st.data(), value=JSON)
    @pytest.mark.slow
    def test_forged_descriptions_with_a_true_checksum(self, name, data, value):
        description, tensors = oracle.unpack(stored(name))
        field = data.draw(st.sampled_from(sorted(description.keys() - {"key_id", "checksum"})))
        forged = oracle.pack(description | {field: value}, tensors)
        try:
            assert type(fhe.load(forged)) is type(fhe.load(stored(name)))
        except fhe.FileFormatError:
            assert value != description[field] or type(value) is not type(description[field])


def assert_refused_or_unchanged(altered, content):
    try:
        loaded = fhe.load(altered)
    except fhe.FileFormatError:
        return
    assert oracle.dumps(loaded) == oracle.dumps(fhe.load(content))
