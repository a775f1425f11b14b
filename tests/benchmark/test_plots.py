"""What the plots draw, and the tables' exports."""

import itertools
import sys
from dataclasses import fields, replace

import pytest
from markdown_it import MarkdownIt

import te_runtime as ter
from te_runtime.benchmark.figures.roofline import moved_bytes
from te_runtime.benchmark.row import Row
from tests.benchmark.support import quick_sweep, results, row

NAMES = ["a|b", r"a\|b", "*a* _b_ `c`", "<b>&amp;", "[x](y) ![i](j)", "~~s~~", r"$\frac{$", "a\nb"]
FP8 = {"dtype": "e4m3", "scaling": "current"}


def sized(name, m, seconds=1e-5, **facts):
    """N and K are 64."""
    return replace(row(name, (seconds,)), m=m, tflops=2 * m * 64 * 64 / seconds / 1e12, **facts)


def grid(names, ms=(16, 256, 4096)):
    rows = (sized(n, m, 1e-6 * m, **it) for n in names for m in ms for it in ({}, FP8))
    return results(*rows, copy_bytes_per_second=1e12)


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def assert_legible(figure):
    """No text overlaps another, or leaves the figure."""
    figure.draw_without_rendering()
    texts = [*figure.texts, *figure.legends[0].get_texts()]
    for axes in figure.axes:
        texts += [axes.title, *axes.texts]
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            texts += [it.label1 for it in axis.get_major_ticks() if low <= it.get_loc() <= high]
    boxes = [(it.get_text(), it.get_window_extent().padded(-1)) for it in texts if it.get_text()]
    assert [name for name, box in boxes if figure.bbox.count_contains(box.corners()) < 4] == []
    assert [(a, b) for (a, x), (b, y) in itertools.combinations(boxes, 2) if x.overlaps(y)] == []


class TestPlots:
    @pytest.fixture(autouse=True)
    def matplotlib(self):
        pytest.importorskip("matplotlib")

    def test_bars_are_grouped_by_shape_and_show_their_values(self):
        rows = sized("a", 8), sized("b", 8, 3e-5), sized("a", 8, 2e-5, torch=2.0, **FP8)
        figure = results(*rows, sized("b", 8, correct=False, **FP8)).plot(y="seconds")
        (axes,) = figure.axes
        assert [bar.get_width() for bar in axes.patches] == pytest.approx([10, 20, 30])
        first, second, third = (bar.get_facecolor() for bar in axes.patches)
        assert first == third != second
        assert [it.get_text() for it in axes.texts] == ["10", "20", "30", "wrong: e4m3 current"]
        assert [it.get_text() for it in axes.get_yticklabels()] == ["a 8x64x64", "b 8x64x64"]
        assert axes.collections[0].get_offsets()[0, 0] == pytest.approx(40)
        assert legend(figure) == ["bf16", "e4m3 current", "PyTorch"]

    def test_a_line_joins_the_rows_that_differ_in_x(self):
        rows = [
            sized(name, m, 1e-6 * m * n) for n, name in enumerate(["a", "_b"], 1) for m in (9, 3)
        ]
        figure = results(*rows, sized("a", 5, failure="no")).plot(x="m", y="seconds")
        lines = [it.get_xydata().ravel().tolist() for it in figure.axes[0].lines]
        assert lines == [pytest.approx([3, 3, 9, 9]), pytest.approx([3, 6, 9, 18])]
        assert legend(figure) == ["a bf16", "_b bf16"]
        assert "rows left out: 1 failed" in figure.get_suptitle()

    def test_cubes_make_a_line_and_unrelated_shapes_do_not(self):
        (line,) = results(*(row(m=m) for m in (8, 16, 32))).plot(x="m").axes[0].lines
        assert line.get_linestyle() == "-"
        unrelated = (replace(row(m=m), n=100 - m) for m in range(1, 20))
        (line,) = results(*unrelated).plot(x="m").axes[0].lines
        assert line.get_linestyle() == "None"

    def test_the_roofline_has_the_measured_ceilings(self):
        sweep = results(row(moved_bytes=4096.0), copy_bytes_per_second=2e12)
        point, ceiling = sweep.plot("roofline").axes[0].lines
        assert point.get_xydata()[0] == pytest.approx([2 * 64**3 / 4096, sweep[0].tflops])
        (x, y), ridge, _ = ceiling.get_xydata()
        assert (y / x, *ridge) == pytest.approx((2, 700.5 / 2, 700.5))

    def test_a_comparison_shows_ratios_and_what_has_none(self):
        before = results(row("a"), row("b"), row("c"))
        figure = before.compare(results(row("a", (5e-6,)), row("b", (2e-5,)), device="B")).plot()
        (axes,) = figure.axes
        assert [bar.get_x() + bar.get_width() for bar in axes.patches] == pytest.approx([2, 0.5])
        assert [it.get_text() for it in axes.texts] == ["2.00x", "0.50x", "only before"]
        assert "The hardware differs" in figure.get_suptitle()
        with pytest.raises(ValueError, match="nothing to plot: 3 only before, 1 only after"):
            before.compare(results(row("d"))).plot()

    @pytest.mark.parametrize("count", [1, pytest.param(34, marks=pytest.mark.slow)])
    @pytest.mark.parametrize("kind", ["bars", "lines", "roofline", "comparison"])
    def test_each_is_legible_and_names_stay_text(self, kind, count):
        sweep = grid([rf"$\frac{{$ layer {number}" for number in range(count)])
        assert_legible(sweep.compare(sweep).plot() if kind == "comparison" else sweep.plot(kind))

    def test_every_colour_is_in_the_legend(self):
        figure = results(row(), row(epilogue="bias")).plot(by="epilogue")
        assert legend(figure) == ["epilogue=none", "bias"]

    def test_many_lines_get_a_panel_for_each_shape(self):
        figure = grid("abcde").plot(x="m")
        assert [axes.get_title() for axes in figure.axes] == [f"{it} n=64 k=64" for it in "abcde"]
        assert {len(axes.lines) for axes in figure.axes} == {2}

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ({"kind": "pie"}, "kind is 'pie'.*roofline"),
            ({"x": "M"}, "x is 'M'.*m, n, k"),
            ({"y": "time"}, "y is 'time'.*seconds"),
            ({"by": ["dtype", 1]}, "by is 1"),
            ({"by": "m"}, "gives 11 colours"),
            ({"kind": "bars", "x": "m"}, "takes no x"),
            ({"x": "groups"}, "nothing to plot: 11 without groups"),
            ({"kind": "roofline"}, "did not measure"),
        ],
    )
    def test_bad_arguments(self, arguments, message):
        with pytest.raises(ValueError, match=message):
            results(*(row(m=m) for m in range(1, 12))).plot(**arguments)


@pytest.mark.parametrize("axes", [{"dtypes": ["f32", "e4m3"]}, {"groups": 1, "dtypes": "e4m3"}])
def test_a_sweep_records_the_bytes_that_older_rows_imply(axes):
    for measured in quick_sweep((32, 48, 16), **axes):
        assert measured.moved_bytes == moved_bytes(replace(measured, moved_bytes=None))


def test_markdown_renders_as_the_table_and_names_stay_text():
    sweep = results(*map(row, NAMES), row(failure="*no* <i>"), device="1. # x")
    for shown in (sweep.compare(sweep), sweep):
        tokens = MarkdownIt("gfm-like", {"linkify": False}).parse(shown.to_markdown())
        assert {it.tag for it in tokens} == {"", "p", "table", "thead", "tbody", "tr", "th", "td"}
        inlines = [it.children for it in tokens if it.children]
        assert {part.type for parts in inlines for part in parts} == {"text"}
        texts = ["".join(part.content for part in parts) for parts in inlines]
        assert {*NAMES[:-1], r"a\nb"} <= set(texts)
    assert {"1. # x, sm_90", "[1] *no* <i>", "10.0"} <= set(texts)
    text = results(row("mlp_up $a$ www.b.c http://d :e:")).to_markdown()
    assert r"| mlp_up \$a\$ www\.b.c http\://d \:e: |" in text


def test_pandas_has_every_field_with_its_type():
    pytest.importorskip("pandas")
    sweep = results(row("=a", groups=8), row("b", failure="no", seconds=None, correct=None))
    frame = sweep.to_pandas()
    assert list(frame) == [field.name for field in fields(Row)]
    assert frame.loc[0, ["name", "groups", "seconds"]].tolist() == ["=a", 8, 1e-5]
    types = frame.dtypes[["m", "groups", "xla", "correct"]]
    assert list(map(str, types)) == ["int64", "Int64", "float64", "boolean"]
    assert frame.attrs["device"] == "Card"
    changes = sweep.compare(results(row("=a", (5e-6,), groups=8))).to_pandas()
    assert changes["verdict"].tolist() == ["faster", "only before"]
    assert changes["speedup"].fillna(0).tolist() == [2, 0]


def test_without_pandas(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ter.UnsupportedError, match="needs pandas"):
        results(row()).to_pandas()
