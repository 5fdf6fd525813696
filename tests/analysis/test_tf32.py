"""FP32 with TF32 and without it are different work, and every output says which it was."""

from tests.analysis.made_up import offline, searched

WITH, WITHOUT = ({"precision": "fp32", "tf32": tf32} for tf32 in (True, False))


def test_size_says_which_and_takes_neither_for_a_repeat_of_the_other(cli, saved):
    out = cli("size", saved(searched(300, **WITH), searched(100, **WITHOUT)), "--peak-qps=1000").out
    assert "tensorrt fp32 without TF32 ·" in out and "Also measured: fp32 with TF32: 300" in out


def test_the_two_are_not_comparable(cli, saved):
    ran = cli("compare", saved(offline(100, **WITHOUT)), saved(offline(300, **WITH)))
    assert "Not comparable (precision: fp32 with TF32 against fp32 without TF32)" in ran.out
    assert "The FP32 points are with TF32." in ran.out


def test_a_side_that_does_not_say_is_still_comparable(cli, saved):
    ran = cli("compare", saved(offline(100, precision="fp32")), saved(offline(300, **WITH)), "--format=json")
    assert ran.json["speedups"][0]["comparable"]


def test_a_gain_names_its_reference(cli, saved):
    assert "fp16       fp32 with TF32  3.00x" in cli("compare", saved(offline(100, **WITH), offline(300))).out


def test_the_error_is_not_passed_off_as_that_of_tf32(cli, saved):
    for way, caveat in ((WITH, True), (WITHOUT, False)):
        folder = saved(offline(100, agreement={"error": 0}, **way))
        for form in ("table", "html"):
            assert ("(checked without TF32)" in cli("report", folder, f"--format={form}").out) == caveat
