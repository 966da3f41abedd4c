import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

import phi
from phi import TensorMeta
from phi.cli.specs import parse_call
from phi.registry.define.table import find_op


def parse(text, op="add"):
    return parse_call(find_op(op), shlex.split(text))


@pytest.mark.parametrize(
    "text",
    [
        "x=f32[64,32].T@gpu",
        "x=float32[64, 32].T@cuda",
        "'x=FP32[ 64 , 32, ].t()@CUDA:0'",
        "x = F32 [64,32] .T @ gpu",
        "x=torch.float32(64,32)@gpu:0.mT",
        "x=float[64x32].transpose(0, -1)@GPU,",
        "x=f32[64,32].permute([1,0])@gpu",
        "x=f32[2048].view(64,32).unsqueeze(0)[0].T.cuda()",
        "x=f32[32,64].strides(1,32)@gpu",
        "x=f32[8,8,32].flatten(0,1).T.to('cuda:0')",
        "x=f32[64\u00a032].T@gpu\r",
    ],
)
def test_spellings_of_one_tensor(text):
    assert parse(text) == ([], {"x": TensorMeta((32, 64), "float32", "gpu:0", (1, 32))})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("bf16[]", TensorMeta((), "bfloat16")),
        ("u8[0,3]", TensorMeta((0, 3), "uint8")),
        ("I8[1_000]", TensorMeta((1000,), "int8")),
        ("f16[4,6][1:, ::2]", TensorMeta((3, 3), "float16", strides=(6, 2), offset=6)),
        ("i64[4,6][...,0,None]", TensorMeta((4, 1), "int64", strides=(6, 1))),
        ("bool[3].expand(2,3)", TensorMeta((2, 3), "bool", strides=(0, 1))),
        ("c64[2,3,4,5].channels_last", TensorMeta((2, 3, 4, 5), "complex64", strides=(60, 1, 15, 3))),
        ("-2.5e-1", -0.25),
        ("[f32[1], f64[2]]", [TensorMeta((1,), "float32"), TensorMeta((2,), "float64")]),
    ],
)
def test_views_numbers_and_lists(text, expected):
    assert parse(f"{text} 1") == ([expected, 1], {})


def test_attributes():
    assert parse("f32[2], axis=(0, -1), keepdim=True dtype=bf16 outputs=a, b none=None", "sum")[1] == {
        "axis": [0, -1],
        "keepdim": True,
        "dtype": "bf16",
        "outputs": ["a", "b"],
        "none": None,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x=f33[2]", "unknown dtype 'f33'"),
        ("x=flaot32[2]", "did you mean 'float32'"),
        ("x=f32[2", "do not match"),
        ("x=f32[2,,3]", "whole numbers"),
        ("x=f32[1.5]", "whole numbers"),
        ("x=f32[-1]", "negative"),
        ("x=f32[2]@tpu", "unknown place 'tpu'"),
        ("x=f32[2].tranpose(0,1)", "did you mean 'transpose'"),
        ("x=f32[2].permute(0,1)", "cannot apply .permute(0,1)"),
        ("x=f32[2].transpose(0)", "too few or too many"),
        ("x=f32[2][::-1]", "cannot apply [::-1]"),
        ("x=f32[2,3].strides(-1,1)", "negative"),
        ("x=f32[2]!", "cannot read '!'"),
        ("x=f32", "expected a tensor such as"),
        ("[3,4]", "expected a tensor such as"),
        ("x=torch.randn(3,4)", "as in f32[3,4]"),
        ("x=", "expected a tensor such as"),
        ("x=1 x=2", "given twice"),
        ("--jsno", "no such option"),
        ("x=f32[99999999999,99999999999]", "cannot apply these dims"),
        (f"x=f32[{'1,' * 17}]", "at most 16 dimensions"),
        ("x=" + "[" * 5000, "nested too deeply"),
        ("x=" + "1" * 70_000, "the most is 65,536"),
        ("'x=__import__(\"os\").abort()'", "expected a tensor such as"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_spec_gets_one_line(text, message):
    with pytest.raises(phi.InvalidArgumentError, match=re.escape(message)) as caught:
        parse(text)
    assert "\n" not in str(caught.value)
    assert len(str(caught.value)) < 400


_PIECES = [
    "x=",
    "f32",
    "[",
    "]",
    "(",
    ")",
    ",",
    " ",
    ".T",
    ".expand",
    ".strides",
    "@",
    "gpu",
    ":",
    "-",
    "3",
    "9" * 20,
    ".",
]


@given(st.lists(st.sampled_from(_PIECES), max_size=12))
def test_any_text_is_read_or_refused(pieces):
    try:
        args, kwargs = parse_call(find_op("add"), ["f32[2]", "".join(pieces)])
    except phi.InvalidArgumentError as error:
        message = str(error)
    else:
        message = str((args, kwargs))
    assert "\n" not in message
