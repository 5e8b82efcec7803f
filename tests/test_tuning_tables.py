"""Reading tuning tables, what their rows do to plans, and the shipped ones."""

import json
import math
import re
from dataclasses import replace

import pytest
import torch
from offers import candidates, settings_of
from products import is_simulated

import wavefit as wf
from support import ROOT, TARGETS, run_python, running_on
from wavefit._tuning import Trial, read_table
from wavefit.cli.problem_files import parse_problem
from wavefit.cli.tuning_file import COLUMNS, update_table
from wavefit.cli.workloads import Workload

HEADER = "arch,units,op,dtype,shape,tile,detail,kernel,settings,source"
LAYER = (4096, 14336)
SHIPPED, SHIPPED_WARNINGS = read_table()


def problem_of(row):
    return parse_problem(row.op, row.dtype, row.shape, row.detail)


def candidates_of(*arguments, **options):
    return candidates(lambda: wf.plan(*arguments, **options))


def plans_with(tmp_path, lines, *requests):
    """The plans of a process that has this table, and what it warns of."""
    path = tmp_path / "table.csv"
    path.write_text("\n".join([HEADER, *lines]))
    code = f"""import json, wavefit
print(json.dumps([vars(wavefit.plan(**request)) for request in {requests!r}]))"""
    result = run_python(code, WAVEFIT_TUNING=str(path))
    return [wf.Plan(**plan) for plan in json.loads(result.stdout)], result.stderr.splitlines()


def decode_step(m, **options):
    return {"op": "gemm4", "shape": (m, *LAYER), "arch": "sm_80"} | options


def row_for(m, settings, kernel="gemm4_mma_m32_bf16", units=""):
    return f"sm_80,{units},gemm4,bf16,{m}x4096x14336,,,{kernel},{settings},default"


def test_the_shipped_files_are_whole_and_say_where_their_rows_came_from():
    assert SHIPPED_WARNINGS == []
    paths = sorted((ROOT / "tuning").glob("*.csv"))
    assert {path.stem for path in paths} >= {*TARGETS, "sm_90"}
    for path in paths:
        assert path.read_text().splitlines()[0] == ",".join(COLUMNS)
        assert read_table(path) == ([row for row in SHIPPED if row.arch == path.stem], [])
    assert len({row.key for row in SHIPPED}) == len(SHIPPED)
    for row in SHIPPED:
        assert re.fullmatch(r"measured on .+|published .+|default", row.source), row.place
        assert bool(row.units and row.microseconds) == row.source.startswith("measured"), row.place


def one_expert(row):
    return "groups=1 preshuffled" if row.op == "grouped" else ""


def problems_for_tile(row):
    """From a single tile to many waves of them, since the estimates choose the tile."""
    m, n, k = map(int, row.tile.split("x"))
    dtypes = [row.dtype] if row.dtype else ["fp8", "int8", "bf16"]
    shapes = [(m * down, n * across, k * 16) for down in (1, 2, 8, 32) for across in (1, 28, 256)]
    return [
        parse_problem(row.op, t, "{}x{}x{}".format(*s), one_expert(row))
        for t in dtypes
        for s in shapes
    ]


@pytest.mark.parametrize("row", SHIPPED, ids=lambda row: row.place)
def test_a_shipped_row_is_reachable(row):
    problems = problems_for_tile(row) if row.tile else [problem_of(row)]
    plans = [problem.plan(row.arch) for problem in problems]
    reached = [plan for plan in plans if any(f"{row.place} " in text for text in plan.reasons)]
    assert reached
    for plan in reached:
        assert row.kernel in ("", "default", plan.kernel)
        assert set(row.settings.split()) <= {f"{n}={v}" for n, v in plan.parameters.items()}


@pytest.mark.parametrize(
    "row",
    [pytest.param(row, marks=[] if row.tile else pytest.mark.gpu, id=row.place) for row in SHIPPED],
)
def test_a_shipped_row_gives_right_results(row):
    """A tile's row is simulated on one tile. A shape's row needs the card that it is for."""
    if not row.tile and wf.plan("gemm", (1, 1, 1)).arch != row.arch:
        pytest.skip(f"this GPU is not {row.arch}")
    place, trial = "cuda", Trial(row.kernel, row.settings)
    if row.tile:
        m, n, k = map(int, row.tile.split("x"))
        problem = parse_problem(row.op, row.dtype or "fp8", f"{m}x{n}x{2 * k}", one_expert(row))
        trial = Trial(row.kernel, f"{row.settings} tile_m={m} tile_n={n} tile_k={k}")
        place = row.arch if is_simulated(row.arch) else place
    else:
        problem = problem_of(row)
    with running_on(place) as device:
        case = Workload(problem, device, row.arch).case()
        assert case.judge(trial.run(case.call))["result"] == "ok"
    torch.cuda.empty_cache()


@pytest.mark.subprocess
def test_a_row_serves_its_own_problem_and_slightly_fewer_tokens(tmp_path):
    served = [decode_step(m) for m in (30, 25)]
    others = [
        *(decode_step(m) for m in (24, 31)),
        decode_step(30, dtype="fp16"),
        decode_step(30, arch="sm_86"),
        decode_step(30, block_size=32),
        decode_step(30, batch_invariant=True),
        decode_step(30, shape=(30, 4096, 4096)),
        decode_step(40),
    ]
    lines = [row_for(30, "splits=12 slices=1", units=108), row_for(40, "splits=12", units=99)]
    plans, warnings = plans_with(tmp_path, lines, *served, *others)
    assert warnings == []
    for plan in plans[:2]:
        assert (plan.kernel, plan.parameters["splits"]) == ("gemm4_mma_m32_bf16", 12)
        assert "table.csv:2 (default) selects" in plan.reasons[0]
    assert wf.plan(**served[0]).parameters["splits"] != 12
    assert plans[2:] == [wf.plan(**request) for request in others]


@pytest.mark.subprocess
def test_a_row_for_a_tile_serves_every_shape_that_gets_the_tile(tmp_path):
    def request(m, **options):
        return {"op": "gemm", "shape": (m, 8192, 4096), "arch": "gfx950"} | options

    served = [
        request(8192 - 128),
        request(4096 - 128, batch_invariant=True),
    ]  # not whole large tiles
    others = [request(16), request(8192, arch="gfx942"), request(8192 - 128, dtype="fp16")]
    default, (unchecked, *rivals) = wf.plan(**served[0]), candidates_of(**served[0])
    tile = "{tile_m}x{tile_n}x{tile_k}".format(**default.parameters)
    checked = next(row.kernel for row in rivals if row.settings == unchecked.settings)
    lines = [f"gfx950,,gemm,,,{tile},,{checked},,", f"gfx950,,gemm,fp16,,{tile},,,warp=9,"]
    plans, (warning,) = plans_with(tmp_path, lines, *served, *others)
    assert plans[0].kernel == plans[1].kernel == checked != default.kernel
    assert plans[2:] == [wf.plan(**each) for each in others]
    assert "table.csv:3: this problem has no candidate 'warp=9'" in warning


@pytest.mark.subprocess
def test_a_broken_row_warns_with_its_line_and_leaves_the_default(tmp_path):
    broken = {
        row_for(30, "", "gemm4_retired"): "kernel is 'gemm4_retired'",
        row_for(30, "splits=two"): "settings has 'splits=two'",
        row_for(30, "splits=2", units="many"): "units is 'many'",
        row_for(30, "splits=2") + ",more": "has 11 cells",
        row_for(30, "", ""): "needs a kernel",
        row_for("3o", "splits=2"): "shape is '3ox4096x14336'",
        row_for(30, "splits=2").replace("sm_80", "sm_8"): "arch is 'sm_8'",
        row_for(30, "splits=2").replace(",,,", ",,turbo,"): "detail is 'turbo'",
        row_for(30, "splits=2").replace("x14336", ""): "three sizes",
        row_for(30, '"splits=2'): "quote is never closed",
        # These two show only when their problem is planned.
        row_for(30, "splits=5"): "no candidate 'gemm4_mma_m32_bf16 splits=5'",
        row_for(8, "", "gemm4_wgmma_m8_bf16"): "no candidate 'gemm4_wgmma_m8_bf16'",
    }
    requests = [decode_step(m) for m in (30, 30, 29, 8)]
    plans, warnings = plans_with(
        tmp_path, [*broken, row_for(16, "splits=3", "")], *requests, decode_step(16)
    )
    assert plans[:-1] == [wf.plan(**request) for request in requests]
    assert plans[-1].parameters["splits"] == 3
    assert len(warnings) == len(broken)
    for line, (warning, cause) in enumerate(zip(warnings, broken.values(), strict=True), 2):
        assert f"table.csv:{line}: " in warning
        assert cause in warning


PLAIN = f"""version,{HEADER}
1,sm_90,132,scaled,e4m3fn,64x7168x18432,,blockwise plain,default,,"measured on a card, at home"
1,gfx950,,scaled,,,128x256x128,,,dsrd_preload=8 dvmem_preload=8,default
"""
SEMICOLONS = PLAIN.replace(",", ";").replace("card;", "card,")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SEMICOLONS.replace("\n", "\r\n;;;;;;;;;;\r\n\r\n"),
        "sep=;\nMy H100, tuned;;\n\n" + SEMICOLONS.replace("132", "132,0"),
        SEMICOLONS.replace(";", "\t").replace("\n", "\r").replace("version\tarch", "Version\tARCH"),
        SEMICOLONS.replace(";", " ; ").replace("\n", "; \n").replace("sm_90", '"SM_90\u00a0"'),
        "# tuned at home\n"
        + PLAIN.replace("blockwise plain", "plain  blockwise nt").replace("e4m3fn", "fp8").rstrip(),
        PLAIN + PLAIN.splitlines()[0],
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    (tmp_path / "plain.csv").write_text(PLAIN)
    (tmp_path / "saved.csv").write_bytes(text.encode())
    rows, warnings = read_table(tmp_path / "plain.csv")
    assert (len(rows), rows[0].source, warnings) == (2, "measured on a card, at home", [])
    assert read_table(tmp_path / "saved.csv") == (rows, [])
    changed = [replace(rows[0], microseconds="9.5"), rows[1], replace(rows[0], units="114")]
    update_table(tmp_path / "saved.csv", changed)
    assert read_table(tmp_path / "saved.csv") == (changed, [])


def test_an_update_keeps_comments_other_columns_and_the_files_own_form(tmp_path):
    lines = [
        b'\xef\xbb\xbf# for the 27" rack, "unclosed;"quote \xe9',
        b"Why;ARCH;op;dtype;shape;kernel;who",
        b'"slow;\nvery";sm_80;gemm4;bf16;30x4096x14336;default;=me',
        b"",
        b"# and this one",
        b"quick ; sm_80 ; GEMM4 ; bf16 ; 8x4096x14336 ; default",
    ]
    path = tmp_path / "table.csv"
    path.write_bytes(b"\r\n".join(lines))
    path.chmod(0o640)
    first, second = read_table(path)[0]
    update_table(path, [])
    assert path.read_bytes() == b"\r\n".join(lines)
    rows = [replace(first, kernel="gemm4_mma_m32_bf16"), replace(first, shape="9x8x7", source="me")]
    update_table(path, rows)
    lines[1] += b";version;source"
    lines[2] = lines[2].replace(b"default", b"gemm4_mma_m32_bf16") + b";1"
    assert path.read_bytes() == b"\r\n".join(
        [*lines, b";sm_80;gemm4;bf16;9x8x7;default;;1;me", b""]
    )
    assert read_table(path) == ([rows[0], second, rows[1]], [])
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_huge_cell_or_a_flood_of_bad_rows_gets_a_short_answer(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(f"{HEADER}\n{row_for(30, chr(0xA0) * 2**22 + 'splits=2')}\n", "utf-8")
    assert [row.settings for row in read_table(path)[0]] == ["splits=2"]
    path.write_text(f"{HEADER}\n{row_for(30, 'x' * 2**20)}\n" + "x\n" * 2**17)
    rows, warnings = read_table(path)
    assert (rows, len(warnings)) == ([], 21)
    assert "but the limit is 512" in warnings[0]
    assert f"{2**17 + 1 - 20} more rows are broken" in warnings[-1]


@pytest.mark.subprocess
def test_a_preload_that_no_kernel_has_is_named_and_leaves_the_shipped_row(tmp_path):
    request = {"op": "scaled", "shape": (2048, 4096, 4096), "dtype": "fp8", "arch": "gfx950"}
    shipped = wf.plan(**request)
    tile = "x".join(str(shipped.parameters[f"tile_{axis}"]) for axis in "mnk")
    row = f"gfx950,,scaled,,,{tile},,,dsrd_preload=3 dvmem_preload=5,default"
    plans, warnings = plans_with(tmp_path, [row], request)
    assert plans == [shipped]
    assert "gfx950.csv" in " ".join(shipped.reasons)
    assert len(warnings) == 1
    assert "table.csv:2: " in warnings[0]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "not a file that can be read"),
        (PLAIN.encode("utf-16"), "not UTF-8"),
        (b"a,b\n1,2\n", "no header"),
        (PLAIN.replace("\n1,", "\n2,").encode(), "version is 2"),
        (b"," * (17 << 20), "16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_table_says_why(tmp_path, data, cause):
    if data is not None:
        (tmp_path / "table.csv").write_bytes(data)
    rows, warnings = read_table(tmp_path / "table.csv")
    assert rows == []
    assert cause in warnings[0]


PROBLEMS = [
    ("gemm", "bf16", "16x4096x4099", "nn"),
    ("gemm", "fp16", "300x512x2048", "batches=3 tn"),
    ("grouped", "bf16", "512x768x1024", "groups=8"),
    ("grouped", "bf16", "512x768x1024", "groups=8 ragged=k tn"),
    ("grouped", "bf16", "512x768x1024", "4bit groups=8 untransposed"),
    ("gemm4", "bf16", "256x4096x4096", ""),
    ("gemm4", "fp16", "7x1000x4099", "block=32"),
    ("gemm4", "fp16", "20x1000x4099", ""),
    ("gemm4", "fp16", "40x1000x4099", ""),
    ("grouped", "bf16", "16x1536x2048", "groups=64 4bit"),
    ("gemm4", "bf16", "8x4096x4096", ""),
    ("transpose", "fp8", "256x3x512", "perm=2.1.0"),
    ("transpose", "bf16", "256x256x2", "perm=1.0.2"),
]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("cells", PROBLEMS, ids=" ".join)
def test_every_candidate_has_a_row_that_selects_it_alone(arch, cells, tmp_path):
    problem, listing = parse_problem(*cells), Trial()
    default = listing.run(lambda: problem.plan(arch))
    rows = listing.candidates()
    assert rows[0].kernel == default.kernel
    assert len(set(rows)) == len(rows) > 1
    update_table(tmp_path / "all.csv", rows)
    assert read_table(tmp_path / "all.csv") == (rows, [])
    for row in rows[:: max(len(rows) // 20, 1)]:
        trial = Trial(row.kernel, row.settings)
        plan = trial.run(lambda row=row: problem_of(row).plan(arch))
        assert trial.candidates()[0] == row
        assert plan.kernel == row.kernel or "panel_n" in row.settings  # its plan names the GEMM
        assert set(row.settings.split()) <= {f"{n}={v}" for n, v in plan.parameters.items()}


def test_a_trial_of_no_candidate_is_refused():
    with pytest.raises(ValueError, match="no candidate 'splits=5'"):
        Trial(settings="splits=5").run(lambda: wf.plan(**decode_step(8)))
    with pytest.raises(ValueError, match="this build has none"):
        Trial("gemm4_retired")
    assert candidates_of(**decode_step(8, batch_invariant=True)) == []


@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
@pytest.mark.parametrize("shape", [(65, 4096, 65536), (130, 28672, 8192), (16, 2048, 65536)])
def test_no_candidate_passes_the_limit_on_a_4bit_workspace(arch, shape):
    def plan():
        return wf.plan("gemm4", shape, arch=arch)

    rows = candidates_of("gemm4", shape, arch=arch)
    most_split = sorted(rows, key=lambda row: settings_of(row).get("splits", math.inf))
    for row in most_split[-100:]:
        assert Trial(row.kernel, row.settings).run(plan).workspace_bytes <= 32 << 20
