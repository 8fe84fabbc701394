"""Traced functions, against the same functions on NumPy's arrays."""

import contextvars
import io
import pickle
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from inspan import fhe
from inspan.fhe.arrays.tracing import staging
from inspan.fhe.circuits import compiler
from tests.fhe.arrays.test_integers import assert_holds, encrypt
from tests.fhe.arrays.test_numpy import check, pick, sample
from tests.fhe.circuits.netlists import adder
from tests.fhe.clear import clear_evaluator
from tests.fhe.pairs import TUNED, pair

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")

WEIGHTS = np.int8([[3, -1, 0], [7, 2, -8], [1, 1, 5]])


def written(a, b):
    a = a.copy()
    a[1:, 0] = b[:-1, 2].astype(a.dtype)
    a.T[1] += a[0]
    return a


# Each takes two arrays of 3 x 3, and gives a third. Some keep rows apart, and others mix them.
STEPS = [
    *[lambda a, b: a + b, lambda a, b: a - b, lambda a, b: -a, lambda a, b: a + a + 3] * 2,
    *[lambda a, b, t=t: a.astype(t) for t in ("i1", "u1", "i2", "u2", "i4", "u4")],
    lambda a, b: a * (b & 7),
    lambda a, b: a * WEIGHTS[1],
    lambda a, b: a @ WEIGHTS,
    lambda a, b: a - WEIGHTS,
    lambda a, b: a >> 3,
    lambda a, b: a << 2,
    lambda a, b: a & 15,
    lambda a, b: ~a ^ b,
    lambda a, b: abs(a),
    lambda a, b: a.astype("i1").astype("i2") // (b.astype("i1") >> 5),
    lambda a, b: a.astype("i1").astype("i2") % (b.astype("i1") >> 5),
    lambda a, b: np.minimum(a, b),
    lambda a, b: np.maximum(a, b),
    lambda a, b: np.clip(a, 0, 9),
    lambda a, b: np.where(a < b, a, 1),
    lambda a, b: (a == b).astype("i1") - (a >= b),
    lambda a, b: a.T,
    lambda a, b: np.roll(a, 1),
    lambda a, b: a[[0, 0, 2]],
    lambda a, b: b + a.sum(1, "i2", keepdims=True),
    lambda a, b: b - a.sum(0, "u1"),
    lambda a, b: b ^ a.argmax(1).astype("u1"),
    lambda a, b: np.cumsum(a, 1, "i2"),
    lambda a, b: np.sort(a.astype("u1"), 0),
    lambda a, b: fhe.lookup(WEIGHTS.ravel(), a),
    written,
]


def random_function(rng, length):
    steps = [(pick(rng, STEPS), *rng.geometric(0.6, 2)) for _ in range(length)]
    outputs = 1, int(rng.integers(1, length))

    def function(*arguments):
        values = list(arguments)
        for step, *ages in steps:
            values.append(step(*(values[-min(age, len(values))] for age in ages)))
        return tuple(values[-age] for age in outputs)

    return function


def bits_of(array):
    return encrypt(array).to_bits().reshape(-1)


@pytest.mark.parametrize("seed", range(60))
def test_random_functions(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(staging, "MAX_UNROLLED", pick(rng, [0, 2000, staging.MAX_UNROLLED]))
    function = fhe.jit(random_function(rng, 7))
    arguments = [sample(rng, (3, 3), pick(rng, [np.int8, np.uint8])) for _ in range(2)]
    check(function, *arguments, hidden=(0, 1))
    if seed % 4 == 0:
        function.circuit(*map(encrypt, arguments)).save(file := io.BytesIO())
        inputs = (pair()[0].decrypt(bits_of(each)) for each in arguments)
        outputs = fhe.Circuit.load(file.getvalue()).evaluate(*inputs)
        for found, expected in zip(outputs, function(*arguments), strict=True):
            assert_holds(bits_of(expected), found)


@pytest.mark.parametrize("narrow", ["i1", "u1"])
@pytest.mark.parametrize("wide", ["i2", "u2"])
def test_ranges_hold_for_all_small_operands(narrow, wide):
    def function(x, y):
        a, b = (x >> 4).astype(wide), (y >> 5).astype(wide)
        wrapped, exact = (x + y).astype(wide), ((x >> 1) - (y >> 1)).astype(wide)
        chosen = np.minimum(a, b), np.maximum(a, b), np.minimum(a & 7, b), np.maximum(a, b & 1)
        return *divmod(a, b), a % b, abs(a), a < b, a * b - a, wrapped + 1, exact - b, *chosen

    x = (np.arange(16)[:, None] * 17).astype(narrow)
    check(function, x, (np.arange(8) * 36).astype(narrow), hidden=(0, 1), jit=True)


@pytest.mark.parametrize("place", [0, 1, 3])
def test_a_lane_that_is_wired_unlike_the_others(place):
    def function(x):
        y = x + 1
        y[place] = x[place]
        return y * 3

    check(function, np.uint8([5, 9, 200, 31]), jit=True)


@pytest.fixture
def planned(monkeypatch):
    """Each plan that is compiled."""
    plans, compile_ = [], compiler._compile
    compiler._operation_plans.clear()
    monkeypatch.setattr(compiler, "_compile", lambda *a: plans.append(compile_(*a)) or plans[-1])
    return plans


@fhe.jit
def score(x, weights):
    return np.argmax(np.maximum(x.astype(np.int32) @ weights + weights[0], 0), axis=-1)


def test_one_plan_serves_every_batch(planned):
    costs = [score.cost(encrypt(np.zeros((*n, 3), "i1")), WEIGHTS) for n in [(), (7,), (20, 50)]]
    assert len(planned) == 1
    assert costs == [(n * costs[0].bootstraps, costs[0].depth) for n in (1, 7, 1000)]


def test_planning_does_not_grow_with_data_that_is_mixed(planned):
    @fhe.jit
    def spread(x):
        return np.sort(x * x - x.max())

    sizes = []
    for count in 256, 2048:
        planned.clear()
        compiler._operation_plans.clear()
        spread.cost(encrypt(np.zeros(count, np.uint8)))
        sizes.append(sum(plan.cost.bootstraps for plan in planned))
    assert 0 < sizes[1] < 2 * sizes[0] < 2000


def test_the_cost_is_what_a_call_takes():
    x, (vm, backend) = encrypt(np.int8([[1, 2, 3], [-4, 5, 6]])), clear_evaluator()
    with vm:
        score(x, weights=WEIGHTS)
    assert score.cost(x, weights=WEIGHTS) == (sum(backend.batches), len(backend.batches))


def bootstraps(function, *arguments):
    return fhe.jit(function).cost(*arguments).bootstraps


def test_ranges_and_unused_bits_save_gates():
    x, y = encrypt(np.uint8(1)), encrypt(np.uint8(2))
    narrow = bootstraps(lambda x, y: x.astype("u2") * y, x, y)
    assert bootstraps(lambda x, y: x.astype("i8") * y, x, y) == narrow
    assert bootstraps(lambda x, y: x.astype("i8") < y.astype("i1"), x, y) <= 10
    assert bootstraps(lambda x, y: (x * y) & 1, x, y) == 1
    assert bootstraps(lambda x: x.astype("i4") >= 0, x) == 0


def test_sums_of_products_share_one_tree_with_their_weights_folded():
    x, weights = encrypt(np.zeros(12, np.int8)), np.arange(-17, 19, 3, dtype=np.int32)

    def looped(x):
        total = 0
        for value, weight in zip(x, weights, strict=True):
            total = total + value * weight
        return total

    vm, backend = clear_evaluator()
    with vm:
        looped(x)
    matrix = bootstraps(lambda x: x @ weights, x)
    assert bootstraps(looped, x) < min(1.25 * matrix, sum(backend.batches) / 3)
    assert bootstraps(lambda x: (x * weights).sum(dtype="i4"), x) < 1.25 * matrix


def test_nothing_that_a_function_reads_goes_stale():
    settings, weights, offset = {"shift": 1}, np.uint8([1, 2]), encrypt(np.uint8([10, 20]))
    function = fhe.jit(lambda x, plain: (x * weights >> settings["shift"]) + offset + plain)
    x, plain = np.uint8([7, 9]), np.uint8([0, 0])
    with clear_evaluator()[0]:
        assert_holds(function(encrypt(x), plain), np.uint8([13, 29]))
        settings["shift"], weights[0], plain[1], offset[0] = 0, 3, 100, encrypt(np.uint8(0))
        assert_holds(function(encrypt(x), plain), np.uint8([21, 138]))


def test_a_plain_value_counts_as_it_was_when_it_was_used():
    def function(x):
        weights = np.int8([1, 2, 3])
        first = x * weights, x @ weights, fhe.lookup(weights, x), x + weights
        weights[:] = 9
        return *first, x * weights

    check(function, np.int8([1, 0, 2]), jit=True)


def test_plain_arrays_run_as_numpy():
    @fhe.jit
    def function(x):
        joined = fhe.roll(fhe.concatenate([x, fhe.stack([x[0], x[0]])]), 1)
        return fhe.where(joined > 2, fhe.minimum(joined, 4), fhe.maximum(joined, 2))

    assert function(np.int8([1, 9])).tolist() == [2, 2, 4, 2]
    check(function, np.int8([1, 9]))


def test_containers_methods_and_nested_functions():
    pair_ = namedtuple("Pair", "low high")

    class Model:
        step = 2

        @fhe.jit
        def __call__(self, values, *, twice):
            x = values["x"][0]
            total = twice(x) + self.step
            return {"ends": pair_(total, [total, x]), "label": "plain"}

    x = encrypt(np.uint8(20))
    with clear_evaluator()[0]:
        result = Model()({"x": [x]}, twice=fhe.jit(lambda x: x + x))
    assert_holds(result["ends"].low, np.array(42, np.uint8))
    assert result["ends"].high[0] is result["ends"].low
    assert result["ends"].high[1] is x
    assert result["label"] == "plain"


def test_the_evaluators_gates_constants_and_circuits_are_traced():
    vm, backend = clear_evaluator()
    circuit, cases = fhe.Circuit.load(adder(8).encode()), np.arange(8) >> np.c_[:3] & 1 == 1
    names = ["and_", "nand", "or_", "nor", "xor", "xnor", "andny", "andyn", "orny", "oryn"]

    def function(a, b, c):
        gates = [getattr(vm, name)(a, b) for name in names] + [vm.not_(a), vm.nor(a, cases[1])]
        gates += [gate(a, b, c) for gate in (vm.mux, vm.majority, vm.xor3)]
        total = vm.constant(np.arange(8), np.uint8)
        with vm:
            total[::2] += a[1::2]
        return *gates, *vm.run(circuit, total, 7)

    with vm:
        expected = function(*map(encrypt, cases))
        backend.batches.clear()
        fhe.jit(function).cost(*map(encrypt, cases))
        assert not backend.batches
        for found, value in zip(fhe.jit(function)(*map(encrypt, cases)), expected, strict=True):
            assert_holds(found, pair()[0].decrypt(value))


def test_a_saved_circuit_runs_on_a_server_for_any_batch(tmp_path, secret):
    x = sample(np.random.default_rng(0), (5, 3), np.int8)
    circuit = score.circuit(encrypt(x[0]), WEIGHTS)
    circuit.save(tmp_path / "score.txt")
    loaded = fhe.Circuit.load(tmp_path / "score.txt")
    assert (loaded.input_widths, loaded.output_widths) == ((24,), (64,))
    assert loaded.cost() == circuit.cost()
    assert loaded.cost().bootstraps <= 1.1 * score.cost(encrypt(x[0]), WEIGHTS).bootstraps
    (found,) = clear_evaluator()[0].run(loaded, encrypt(x).to_bits().reshape(5, -1))
    assert_holds(found, score(x, WEIGHTS).astype(np.uint64))
    secret.save(tmp_path / "key")
    with pytest.raises(FileExistsError, match="holds a secret key"):
        circuit.save(tmp_path / "key")


def test_each_argument_is_an_input_even_if_it_is_unused_or_given_twice():
    x = encrypt(np.uint8(0))
    circuit = fhe.jit(lambda a, unused, b: (a - b, b, a & 0)).circuit(x, x, b=x)
    circuit.save(file := io.BytesIO())
    fhe.Circuit.load(file.getvalue()).save(again := io.BytesIO())
    assert fhe.Circuit.load(again.getvalue()).evaluate(9, 1, 2) == (7, 2, 0)


def test_keyword_inputs_are_in_the_order_of_the_parameters():
    x = encrypt(np.uint8(0))
    function = fhe.jit(lambda a, b, *, c, **more: (a, b, c, more["d"]))
    assert function.circuit(d=x, c=x, b=x, a=x).evaluate(1, 2, 3, 4) == (1, 2, 3, 4)


def test_a_trace_stays_in_its_call_and_thread():
    """`asyncio` copies the context for each of its tasks and threads."""
    x, contexts = encrypt(np.uint8(20)), []

    @fhe.jit
    def function(x):
        contexts.append(contextvars.copy_context())
        with ThreadPoolExecutor(1) as threads:
            return x + threads.submit(contexts[0].run, doubled).result()

    def doubled():
        assert_holds(result := x + x, np.array(40, np.uint8))
        return result

    with clear_evaluator()[0]:
        assert_holds(function(x), np.array(60, np.uint8))
    contexts[0].run(doubled)


def test_functions_are_pickled_for_other_processes():
    assert pickle.loads(pickle.dumps(score)) is score
    twin = pickle.loads(pickle.dumps(fhe.jit(written)))
    assert twin.__wrapped__ is written
    check(twin, WEIGHTS, WEIGHTS.T, hidden=(0, 1))


@pytest.mark.parametrize("device", TUNED)
def test_at_full_security(device):
    (secret, cloud), x = pair(fhe.DEFAULT), np.int8([-100, 7, 31])
    with fhe.Evaluator(cloud, device):
        assert secret.decrypt(score(secret.encrypt(x), WEIGHTS)) == score(x, WEIGHTS) == 1


@pytest.mark.slow
def test_stages_on_several_gpus(mock_gpus, monkeypatch):
    monkeypatch.setattr(staging, "MAX_UNROLLED", 0)
    mock_gpus.forbidden = {0}
    bits = np.array([1, 1, 0, 1], bool)
    function = fhe.jit(lambda x: (x & x[::-1]).all() ^ x)
    with fhe.Evaluator(pair()[1], "cuda:1,cuda:2"):
        assert_holds(function(encrypt(bits)), bits)


def test_a_function_past_the_limit_is_refused_before_it_is_planned(planned, monkeypatch):
    monkeypatch.setattr("inspan.fhe.circuits.stage.MAX_GATES", 5000)

    @fhe.jit
    def endless(x):
        while True:
            x = x * x + 1

    x = encrypt(np.zeros(200, np.uint8))
    with pytest.raises(ValueError, match=r"endless needs about .* the limit is 5,000"):
        endless(x)
    with pytest.raises(ValueError, match="As one circuit"):
        fhe.jit(lambda x: x * x).circuit(x)
    assert not planned


def test_misuse(secret):
    x, kept = encrypt(np.uint8([200, 7])), []
    stranger = fhe.keygen(fhe.INSECURE_FOR_TESTS, allow_insecure=True)[0].encrypt(np.uint8(1))
    vm = clear_evaluator()[0]
    fhe.jit(lambda x: kept.append(x + 1))(x)

    def in_a_thread(x):
        with ThreadPoolExecutor(1) as threads:
            return threads.submit((x + 1).copy).result()

    for function, error, reason in [
        (lambda x: x if x[0] > 1 else -x, TypeError, "no truth value"),
        (lambda y: y.__iadd__(1), TypeError, r"cannot write.*x\.copy"),
        (lambda y: y.to_bits().__setitem__(0, y[0] > 1), TypeError, "cannot write"),
        (lambda y: x.__setitem__(0, y[1]), TypeError, "cannot write"),
        (lambda y: y.sort(), TypeError, "cannot write"),
        (lambda x: secret.decrypt(x + 1), TypeError, "has no ciphertexts"),
        (lambda x: (x + 1).save(io.BytesIO()), TypeError, "has no ciphertexts"),
        (lambda x: x + kept[0], TypeError, "has no ciphertexts"),
        (lambda x: kept[0], TypeError, "has no ciphertexts"),
        (in_a_thread, TypeError, "has no ciphertexts"),
        (lambda x: x + stranger, fhe.KeyMismatchError, "another key"),
    ]:
        with vm, pytest.raises(error, match=reason):
            fhe.jit(function)(x)
    for misuse, error, reason in [
        (lambda: kept[0] + 1, TypeError, "has no ciphertexts"),
        (lambda: x.__setitem__(..., kept[0]), TypeError, "has no ciphertexts"),
        (lambda: kept[0].__setitem__(..., x), TypeError, "has no ciphertexts"),
        (lambda: fhe.jit(lambda x: x + 1)(stranger), fhe.KeyMismatchError, "cloud key"),
        (lambda: fhe.jit(3), TypeError, "Expected a function"),
        (lambda: score.cost(WEIGHTS, WEIGHTS), TypeError, "returns nothing encrypted"),
        (lambda: score.circuit(WEIGHTS, WEIGHTS), TypeError, "must take an encrypted"),
        (lambda: fhe.jit(lambda y: (y, 1)).circuit(x), TypeError, "only encrypted"),
        (lambda: fhe.jit(lambda y: y + x).circuit(x), TypeError, "not among its arguments"),
        (lambda: fhe.jit(lambda y: y[:0]).circuit(x), ValueError, "empty"),
    ]:
        with vm, pytest.raises(error, match=reason):
            misuse()
    with pytest.raises(RuntimeError, match="score on encrypted values needs an evaluator"):
        score(encrypt(WEIGHTS), WEIGHTS)
    assert_holds(x, np.uint8([200, 7]))
