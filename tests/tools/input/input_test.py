import json
import math
import struct
from pathlib import Path

import pytest

from command import refusal, report

CLEAN = "name\tshape\tdtype\nwte\t100x8\tfloat32\nbias\t8\tbfloat16\n"
PLAN = [
    {"bytes": 16, "dtype": "bfloat16", "tensors": ["bias"]},
    {"bytes": 3200, "dtype": "float32", "tensors": ["wte"]},
]


def saved(tmp_path, content, name="tensors.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


def safetensors(header):
    return struct.pack("<Q", len(header)) + header.encode()


@pytest.mark.parametrize(
    ("model", "buckets"),
    [("gpt2-124m", 13), ("gpt2-345m", 50), ("bert-base", 13), ("resnet50", 4), ("llama3-8b", 226)],
)
def test_built_in_models_equal_the_real_ones(model, buckets):
    table = Path("tests/data/models", model.replace("-", "_") + ".tsv")
    rows = [line.split("\t") for line in table.read_text().splitlines()[1:]]
    each_alone = report(f"plan --model {model} --bucket-size 1")["buckets"]
    assert [(b["tensors"][0], b["bytes"], b["dtype"]) for b in reversed(each_alone)] == [
        (name, math.prod(map(int, shape.split("x"))) * (4 if dtype == "float32" else 2), dtype)
        for name, shape, dtype in rows
    ]
    plan = report(f"plan --model {model}")
    assert len(plan["buckets"]) == buckets and plan == report("plan --tensors", table)


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        f"```tsv\n{CLEAN}```\n",
        "My model\n\n" + CLEAN.replace("\t", ";").replace("name;shape", "NAME;Shape") + ";;\n",
        'name,shape,dtype\nwte,"(100, 8)",fp32\n\nbias,"(8,)",bf16',
        "name,shape,dtype\nwte,torch.Size([100, 8]),torch.float32\nbias,[8],torch.bfloat16\n",
        "dtype shape name\ndtype('float32') 100*8 wte\nBF16 8 bias\n",
        "| name | shape | dtype |\n|---|---|---|\n| wte | 100 x 8 | |\n| bias | 8 | bf16 |\n",
        safetensors(
            '{"__metadata__":{},"wte":{"dtype":"F32","shape":[100,8]},"bias":{"dtype":"BF16","shape":[8]}}'
        ),
    ],
)
def test_files_as_people_save_them_read_alike(tmp_path, content):
    assert report("plan --tensors", saved(tmp_path, content))["buckets"] == PLAN


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN + "\nwte\t3\n", "tensors.csv:5: the name 'wte' is repeated from line 2"),
        (CLEAN + "x\t3x-1\n", "tensors.csv:4"),
        (CLEAN + "x\t3\tfloat33\n", "float33"),
        (CLEAN + "x\t99999999999x99999999999\n", "tensors.csv:4"),
        ("name,shape\nw,768,2304\n", "3 cells"),
        ("", "no header"),
        (CLEAN + "x\0y\t3\n", "not a text file"),
        (CLEAN + "x\0yz\t3\n", "not a text file"),
        (safetensors('{"w":{"dtype":"F32"}}'), "tensor 'w'"),
        (safetensors('{"w":{"dtype":"F32","shape":[1]}}')[:20], "is the download complete"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, content, words):
    assert words in refusal("plan --tensors", saved(tmp_path, content))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
@pytest.mark.parametrize("name", ["entrée", "größe", "año", "première"])
@pytest.mark.parametrize("title", ["", "Modèle – poids\n"])
def test_names_survive_the_encodings_that_windows_saves(tmp_path, encoding, name, title):
    text = title + CLEAN.replace("wte", name).replace("x8", "×8")
    buckets = report("plan --tensors", saved(tmp_path, text.encode(encoding)))["buckets"]
    assert buckets == [PLAN[0], PLAN[1] | {"tensors": [name]}]


def test_names_stay_text_in_json(tmp_path):
    name = 'a"b\\c</script>é'
    file = saved(tmp_path, safetensors(json.dumps({name: {"dtype": "F32", "shape": []}})))
    assert report("plan --tensors", file)["buckets"][0]["tensors"] == [name]


@pytest.mark.parametrize("size", ["32M", "32MB", "32MiB", "32m", "32768K", "33554432"])
def test_sizes_are_powers_of_1024(size):
    assert report("plan --model resnet50 --bucket-size", size)["bucket_size"] == 32 << 20


@pytest.mark.parametrize("size", ["0", "-1", "lots", "1e30", "99999999999G"])
def test_bad_sizes_are_refused(size):
    assert "bucket" in refusal(f"plan --model resnet50 --bucket-size={size}")


def checkpoint(folder, index=True):
    files = {
        "part-9-of-2.safetensors": ("wte", "F32", [100, 8]),
        "part-10-of-2.safetensors": ("bias", "BF16", [8]),
    }
    for file, (name, dtype, shape) in files.items():
        saved(folder, safetensors(json.dumps({name: {"dtype": dtype, "shape": shape}})), file)
    if index:
        weight_map = {name: file for file, (name, *_) in files.items()}
        saved(
            folder,
            "\ufeff" + json.dumps({"weight_map": weight_map}),
            "model.safetensors.index.json",
        )
    return [folder / file for file in files]


def test_a_checkpoint_reads_alike_by_its_files_its_index_and_its_folder(tmp_path):
    assert report("plan --tensors", *checkpoint(tmp_path, index=False))["buckets"] == PLAN
    assert report("plan --tensors", tmp_path)["buckets"] == PLAN
    checkpoint(tmp_path)
    saved(tmp_path, safetensors('{"wte":{"dtype":"F32","shape":[1]}}'), "consolidated.safetensors")
    for path in (tmp_path, tmp_path / "model.safetensors.index.json"):
        assert report("plan --tensors", path)["buckets"] == PLAN
    assert report("plan --dtype fp16 --tensors", tmp_path)["buckets"] == [
        {"bytes": 1616, "dtype": "float16", "tensors": ["bias", "wte"]}
    ]
    assert report("sync --ranks 2 --steps 1 --dtype float32 --tensors", tmp_path)["verified"]


def test_a_broken_checkpoint_is_refused_with_the_cause(tmp_path):
    assert "no .safetensors file" in refusal("plan --tensors", tmp_path)
    first, second = checkpoint(tmp_path)
    assert "'wte' is in both" in refusal("plan --tensors", first, second, first)
    second.write_bytes(first.read_bytes())
    assert f"lists 'bias', which {second.name} lacks" in refusal("plan --tensors", tmp_path)
    second.unlink()
    assert second.name in refusal("plan --tensors", tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    assert "one of 2 files" in refusal("plan --tensors", tmp_path)
    assert "no weight_map" in refusal("plan --tensors", saved(tmp_path, "{}", "config.json"))
    assert "not int8" in refusal("plan --model resnet50 --dtype int8")


@pytest.mark.parametrize("name", ["a[0", "a(", "a(b[c", "a]", "a[0]"])
@pytest.mark.parametrize(
    "row", ["{},8,float32", "{},(2, 4),float32", "{};[2, 4];float32", "{} [8] float32"]
)
def test_a_name_may_have_an_unclosed_bracket(tmp_path, name, row):
    separator = row[2]
    text = separator.join(["name", "shape", "dtype"]) + "\n" + row.format(name) + "\n"
    assert report("plan --tensors", saved(tmp_path, text))["buckets"] == [
        {"bytes": 32, "dtype": "float32", "tensors": [name]}
    ]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("snyc", "sync"), ("benchmark", "bench"), ("Plan", "plan"), ("docter", "doctor")],
)
def test_an_unknown_subcommand_suggests_the_nearest(typed, meant):
    assert f"did you mean '{meant}'" in refusal(typed)
