"""The kit on a GPU, as people use one. Those that take longest come first, and so start first."""

import pytest

from tests.cuda import jobs
from tests.cuda.jobs import Large, OnTwoRanks, Script, Selftest

pytestmark = pytest.mark.slow("device")
CORPUS = jobs.ROOT / "benchmarks/score/programs"


def each(*all_of_them):
    ids = [next(iter(vars(job).values()), "") or "plain" for job in all_of_them]
    return pytest.mark.parametrize("job", all_of_them, ids=ids)


def assert_green(done, *also):
    print(done["shares"])
    assert done["is_green"], done["text"]
    assert {"gradients", "updates", *also} <= set(done["passed"]), done["text"]


@each(
    Selftest("caught located"),
    Selftest("false_alarms sensitivity:float32 sensitivity:bf16"),
    Selftest("named kernel_sensitivity:float32 kernel_sensitivity:bf16 kernel_sensitivity:fp16"),
)
def test_the_selftest(done):
    print(*(check.detail for check in done), sep="\n")
    assert [check for check in done if not check] == []


@each(Large(), Large("--fault"))
def test_a_large_model_is_sampled(done, job):
    print(f"{done['seconds']:.0f} s")
    if job.switches:
        assert {"gradients", "operators"} <= set(done["failed"]), done["text"]
    else:
        assert_green(done, "operators")


@each(
    Script("trainer.py llama torch_compile", needs="accelerate"),
    Script("loop.py transformer bf16 --compile"),
    Script("loop.py transformer fp16 --compile", needs="cuda"),
    Script("loop.py transformer tf32 --compile reduce-overhead", needs="cuda"),
    Script("loop.py convolutions default --compile", needs="cuda"),
    Script("loop.py transformer float32 --compile", needs="cuda"),
)
def test_a_compiled_script_is_green(done):
    assert_green(done)


@pytest.mark.e2e
@pytest.mark.parametrize("job", [jobs.contract])
def test_the_contract(done):
    assert [check for check in done if not check] == []


@each(
    *(Script(f"trainer.py {words}", needs="accelerate") for words in ("bert", "llama bf16")),
    Script("trainer.py llama tf32", needs="cuda"),
    Script("trainer.py bert fp16", needs="cuda"),
    Script("loop.py transformer tf32 --optimizer foreach"),
    Script("loop.py transformer bf16 --dropout 0.1"),
    Script("loop.py transformer fp16"),
    Script("loop.py transformer float32 --optimizer capturable --dropout 0.1", needs="cuda"),
    Script("loop.py transformer float32 --optimizer capturable --graph", needs="cuda"),
    Script("loop.py transformer float32 --prefetch"),
    Script("loop.py transformer bf16 --attention FLASH_ATTENTION"),
    Script("loop.py transformer bf16 --attention EFFICIENT_ATTENTION", needs="cuda"),
    Script("loop.py transformer bf16 --attention CUDNN_ATTENTION", needs="cuda"),
    Script("loop.py convolutions default --optimizer fused-sgd"),
    Script("loop.py convolutions tf32"),
    Script("loop.py convolutions bf16"),
    Script("loop.py convolutions fp16 --dropout 0.1"),
    Script("loop.py convolutions float32 --sync-norm"),
    Script("loop.py lstm default"),
    Script("loop.py lstm bf16"),
    Script("loop.py lstm float32 --dropout 0.1"),
    Script("triton_kernel.py", needs="triton"),
    OnTwoRanks("sync_norm.py"),
)
def test_a_right_script_is_green(done):
    assert_green(done)


@pytest.mark.e2e
@each(Script("trainer.py llama", needs="accelerate"), Script("loop.py transformer float32"))
def test_the_commonest_scripts_are_green(done):
    assert_green(done, "operators")


@each(Script("triton_kernel.py --wrong", needs="triton"), OnTwoRanks("sync_norm.py --wrong"))
def test_a_wrong_script_is_red(done, job):
    assert ("derivative" if "triton" in job.command else "gradients") in done["failed"], done[
        "text"
    ]


@each(
    *(
        Script(f"{command}{precision}", folder=CORPUS)
        for command in (
            "speech.py lstm", "adversarial.py dcgan", "adversarial.py wgan_gp", "draws.py gumbel",
            "reinforcement.py dqn", "habits.py averaged", "schedulers.py LambdaLR --adamw",
        )
        for precision in ("", " --bf16")
    )
)  # fmt: skip
def test_a_part_of_the_corpus_is_green(done):
    assert_green(done, "operators")
