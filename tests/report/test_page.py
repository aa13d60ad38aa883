import random
import re
from html.parser import HTMLParser

import pytest
from report.records import STORED, end, entry, finding, hostile, killed, sample, write

from leakcb.model.sizes import GIB, MIB
from leakcb.report.charts import charts, thin
from leakcb.report.growth_charts import growth_charts
from leakcb.report.page import render
from leakcb.report.reading import read_run


class Page(HTMLParser):
    def __init__(self, log_dir):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.source = render("report", run=read_run(log_dir))
        self.feed(re.sub(r"<style>.*?</style>", "", self.source, flags=re.DOTALL))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data + "\n"


def test_the_page_tells_the_story_in_order():
    parts = ["1 leak", "Curves", "Limit, 751 MiB", "Forecast: runs out near step 407", "Epoch end", "Growing", "Action"]
    parts += [
        "Findings",
        "previews.append",
        "saved a checkpoint",
        "Largest holders",
        "previews",
    ]
    assert re.search(".*".join(map(re.escape, parts)), Page(STORED).text, re.DOTALL)


def test_every_mark_is_at_its_step():
    [chart] = charts(read_run(STORED).attempts[0])
    assert chart.findings == [(47, 1, "growing"), (141, 1, "leak")]
    assert (chart.actions, chart.epochs) == ([47, 141], [41, 81, 121])
    assert chart.forecast == (chart.main[-1], (407, chart.limit))


def test_the_page_fetches_nothing_and_its_ids_are_unique():
    parsed = Page(STORED)
    ids = [value for name, value in parsed.attributes if name == "id"]
    links = [value for name, value in parsed.attributes if name.endswith(("href", "src"))]
    assert len(ids) == len(set(ids))
    assert {*links, *re.findall(r"url\((.*?)\)", parsed.source)} <= {f"#{each}" for each in ids}
    assert "://" not in parsed.source


def test_every_colour_of_the_drawings_has_a_light_and_a_dark_value():
    source = Page(STORED).source
    drawings = "".join(re.findall(r"<svg.*?</svg>", source))
    names = set(re.findall(r"var\((--\w+)\)", drawings))
    assert {source.count(f"{name}: #") for name in names} == {2}
    assert not re.search(r"(fill|stroke): #", drawings)


def test_text_from_a_record_stays_text(tmp_path):
    hostile(tmp_path / "<img>")
    parsed = Page(tmp_path)
    assert not parsed.tags & {"script", "img"}
    assert parsed.text.count("<script>alert(1)</script>") >= 12
    assert not re.search("[\x1b\u202e\ud800]", parsed.source)


def test_the_page_stays_small_after_a_million_steps_on_many_ranks(tmp_path):
    noise = random.Random(0)
    entries = [sample(step, (500 + step // 5000) * MIB + noise.randrange(50 * MIB)) for step in range(0, 10**6, 500)]
    entries += [entry("epoch", step, epoch=step // 2000) for step in range(2000, 10**6, 2000)]
    entries += [entry("action", step, trigger="pressure", action="empty_cache", result="") for step in range(500)]
    for rank in range(24):
        write(tmp_path, *entries, finding(10**6, steps_to_oom=10**7), end(10**6), rank=rank, ranks=24)
    parsed = Page(tmp_path)
    assert len(parsed.source.encode()) < 100_000
    assert "Other ranks (6 of 23)" in parsed.text
    assert "500 times, ranks 0-23" in parsed.text


def test_thinning_keeps_a_spike_and_both_ends():
    points = [(step, 9 if step == 54_321 else 1) for step in range(100_000)]
    kept = thin(points, 100)
    assert len(kept) <= 204
    assert {(0, 1), (54_321, 9), (99_999, 1)} <= set(kept)


def test_the_leaking_rank_and_its_device_come_first(tmp_path):
    for rank in range(3):
        samples = [sample(step, **{f"cuda:{rank}/allocated": GIB, "workers/private": MIB}) for step in (1, 20)]
        write(tmp_path, *samples, *[finding(9, memory="cuda:1")] * (rank == 1), end(), rank=rank, ranks=3)
    device, host = charts(read_run(tmp_path).attempts[0])
    assert (device.rank.number, device.memory, len(device.others)) == (1, "cuda:1", 2)
    assert host.main == [(1, 502 * MIB), (20, 521 * MIB)]


def test_a_distant_limit_gets_a_view_of_its_own(tmp_path):
    write(tmp_path, *(sample(step, **{"host/limit": 64 * GIB}) for step in (1, 9)), finding(9, steps_to_oom=60_000))
    near, far = charts(read_run(tmp_path).attempts[0])[0].views()
    assert (near.limit, near.forecast) == (None, None)
    assert far.forecast[1] == (60_009, 64 * GIB)


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([], "No memory reading"),
        ([killed(0)], "for item in big:"),
        ([sample(0), killed(0)], "Killed"),
        ([sample(1, **{"host/used": float("nan"), "host/limit": "x"}), sample(2)], "In use, up to 502 MiB"),
        ([sample(10**25, 1e29), sample(-5, -1), finding(3, steps_to_oom=-4)], "Forecast"),
        ([sample(1, **{"handles/files": 70}), finding(1, memory="handles")], "Open files, up to 70"),
    ],
)
def test_sparse_and_odd_records_make_a_page(tmp_path, entries, expected):
    write(tmp_path, *entries)
    assert expected in Page(tmp_path).text


def test_several_runs_are_shown_the_leaking_one_first(tmp_path):
    write(tmp_path, sample(1), finding(1), end())
    write(tmp_path, sample(1), end(), attempt=2)
    assert re.search(r"A leak in 1 of 2 runs.*run run1.*No leak.*run run2", Page(tmp_path).text, re.DOTALL)


def test_a_leak_in_shared_memory_is_drawn_against_its_limit(tmp_path):
    samples = [sample(step, **{"shm/used": step * MIB, "shm/limit": 64 * MIB}) for step in range(1, 41)]
    write(tmp_path, *samples, finding(40, memory="shm", steps_to_oom=24), end(40))
    parts = ["Memory in /dev/shm", "In use, up to 40", "Limit, 64", "runs out near step 64", "Memory leak in /dev/shm"]
    assert re.search(".*".join(map(re.escape, parts)), Page(tmp_path).text, re.DOTALL)


@pytest.mark.parametrize(
    ("entries", "headline"),
    [
        ([entry("missing", 1, subject="cuda memory"), end()], "No leak; cuda memory could not be measured"),
        ([end(0)], "No verdict, as no step was recorded"),
    ],
)
def test_a_verdict_that_may_have_missed_a_leak_does_not_look_clean(tmp_path, entries, headline):
    write(tmp_path, *entries)
    parsed = Page(tmp_path)
    assert headline in parsed.text
    assert ("class", "card growing") in parsed.attributes


def test_a_page_for_an_out_of_memory_error_leads_with_the_cause_and_the_fix(tmp_path):
    message = "out of memory: too big\n  Needs    9 GiB\n  Fix      Use <less>.\n           Or more."
    write(tmp_path, entry("oom", 3, verdict="step_too_big", message=message), end(3, "oom"))
    shown = Page(tmp_path)
    assert ">Out of memory: too big</h1>" in shown.source
    assert re.search(r"<dt>Fix</dt>\s*<dd[^>]*><p>Use &lt;less&gt;.</p><p>Or more.</p>.*<dt>Needs<", shown.source, re.S)
    assert "no leak" not in shown.text.lower()


def test_a_finished_run_has_no_forecast_drawn(tmp_path):
    write(tmp_path, sample(1), sample(100), finding(100, steps_to_oom=400), end())
    text = Page(tmp_path).text
    assert "Forecast" not in text and "Outlook" not in text
    assert "This run finished; a longer one runs out near step 500" in text


def test_the_account_is_drawn_by_holder_over_the_stages(tmp_path):
    def stage(first):
        row = {"memory": "host", "holder": "kept[*]", "reason": "leak", "ignored": False, "unjudged": False}
        rows = [{**row, "bytes": 9 * MIB}, {**row, "holder": None, "reason": "cache", "bytes": MIB}]
        gains = entry("gains", first + 5, rows=[{**row, "bytes": 4 * MIB}])
        return [sample(first), gains, sample(first + 10), entry("growth", first + 10, rows=rows), end(first + 10)]

    write(tmp_path, *stage(1), *stage(11))
    (chart,) = growth_charts(read_run(tmp_path).attempts[0].most_grown)
    assert chart.curves["kept[*]"] == [(6, 4 * MIB), (11, 9 * MIB), (16, 13 * MIB), (21, 18 * MIB)]
    assert chart.curves["All growth"][-1] == (21, 20 * MIB)
    assert re.search(r"18.0 MiB\s+kept\[\*\]\s+leak\s+2.0 MiB\s+free memory", Page(tmp_path).text)


@pytest.mark.parametrize("peak", [700, 5000])
def test_every_line_is_inside_its_chart(tmp_path, peak):
    samples = [sample(step, **{"host/peak": peak * MIB, "host/limit": 64 * GIB}) for step in (1, 20)]
    write(tmp_path, *samples, finding(20), end(20), ranks=2)
    write(tmp_path, sample(1), sample(90), end(90), rank=1, ranks=2)
    source = Page(tmp_path).source
    boxes = re.findall(r'<clipPath id="(\w+)"><rect x="(\S+)" y="(\S+)" width="(\S+)" height="([\d.]+)"', source)
    boxes = {name: list(map(float, box)) for name, *box in boxes}
    lines = re.findall(r'<path d="M ([^"]+)" clip-path="url\(#(\w+)\)"', source)
    assert lines
    for line, name in lines:
        left, top, width, height = boxes[name]
        numbers = list(map(float, line.split()))
        assert all(left - 0.2 <= x <= left + width + 0.2 for x in numbers[::2])
        assert all(top - 0.2 <= y <= top + height + 0.2 for y in numbers[1::2])


def test_the_page_draws_where_the_memory_was_and_the_true_peak(tmp_path):
    parts = [
        {"name": "optimizer state", "kind": "optimizer state", "bytes": 3 * GIB},
        {"name": "saved[*]", "kind": "variables", "bytes": GIB},
    ]
    failed = entry("oom", 3, verdict="step_too_big", message="", cause="unused_tensor", memory="cuda:0", parts=parts)
    write(tmp_path, sample(1), sample(2, **{"host/peak": 994 * MIB}), {**failed, "asked": GIB}, end(3, "oom"))
    shown = Page(tmp_path)
    assert [value.split(";")[0] for name, value in shown.attributes if str(value).startswith("width:")] == [
        f"width:{share:.2%}" for share in (0.6, 0.2, 0.2)
    ]
    assert len(set(re.findall(r"--hue:([\d.]+)", shown.source))) == 3
    assert all(text in shown.text for text in ("The 4.0 GiB on cuda:0", "saved[*]", "asked for", "Peak, 994 MiB"))
