"""The HTML report in headless browsers. With PARITY_REQUIRE_BROWSER set, these tests cannot skip."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from playwright import sync_api
from playwright.sync_api import expect

from parity.reports import page as pages
from parity.reports.changes import changes
from parity.reports.files import read_report
from parity.reports.report import OUTCOMES, Report, merge
from parity.results.result import Result
from parity.results.text import percent

ROOT = Path(__file__).parents[1]
RESULTS = ".batch > details"
SHOWN = f"{RESULTS}:visible"


@pytest.fixture(scope="module")
def playwright():
    with sync_api.sync_playwright() as started:
        yield started


@pytest.fixture(scope="module")
def browser(request, playwright):
    """Firefox is the system's own. From 1.65 on, Playwright needs a command that it lacks."""
    name = getattr(request, "param", "chromium")
    path = shutil.which(name) or shutil.which({"chromium": "chromium-browser", "firefox": "firefox-esr"}[name])
    options = {"args": ["--disable-background-networking"]} if name == "chromium" else {"channel": "moz-firefox"}
    try:
        launched = getattr(playwright, name).launch(executable_path=path, **options)
    except sync_api.Error as error:
        refuse = pytest.fail if os.environ.get("PARITY_REQUIRE_BROWSER") else pytest.skip
        refuse(f"needs {name} (see `make browser`): {error.message.splitlines()[0]}")
    yield launched
    launched.close()


in_firefox_too = pytest.mark.parametrize("browser", ["chromium", "firefox"], indirect=True)
NO_OVERRIDES = dict.fromkeys(["color_scheme", "reduced_motion", "forced_colors", "contrast"], "null")


@pytest.fixture(scope="module")
def gallery(tmp_path_factory):
    """A real run, with every status and picture."""
    folder = tmp_path_factory.mktemp("gallery")
    selection = "not bfloat16 and not colwise and not (tiled_kernel and tp1)"
    command = ["pytest", "benchmarks/gallery.py", "-k", selection, "-p", "no:cacheprovider", "--parity-report", folder]
    run = subprocess.run([sys.executable, "-m", *command], cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert run.returncode == 1, run.stdout + run.stderr
    return read_report(folder / "report.json")


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report from a file. Afterwards, no page may have asked for another file or logged an error."""
    contexts, complaints, is_firefox = [], [], browser.browser_type.name == "firefox"

    def show(report, changes=None, fragment="", **options):
        file = tmp_path / f"{len(contexts)}.html"
        file.write_text(pages.render(report, changes), encoding="utf-8")
        contexts.append(browser.new_context(**(NO_OVERRIDES if is_firefox else {"offline": True}), **options))
        page = contexts[-1].new_page()
        page.on("request", lambda request: request.url.startswith(file.as_uri()) or complaints.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.goto(file.as_uri() + fragment)
        return page

    yield show
    for context in contexts:
        context.close()
    assert complaints == []


def opened(page, case):
    page.locator("#matrix tr", has_text=case).get_by_role("link").first.click()
    result = page.locator(f"{RESULTS}:target")
    expect(result.locator(".body")).to_be_visible()
    return result


def cases(page):
    return page.locator(f"{SHOWN} > summary strong").all_inner_texts()


def test_it_opens_on_the_matrix_with_failures_first(show, gallery):
    page = show(gallery)
    expect(page.locator("h1")).to_have_text("5 of 13 results fail")
    expect(page.locator("#matrix tbody tr").first).to_be_in_viewport()
    words = page.locator("#matrix .pill").all_inner_texts()
    listed = page.locator(f"{RESULTS} > summary .pill").all_inner_texts()
    assert list(dict.fromkeys(listed)) == list(OUTCOMES.values())
    assert (words[0], sorted(words)) == ("failed", sorted(listed))
    expect(page.locator("#environment")).to_contain_text(gallery.environment["torch"])


def test_nothing_else_looks_like_a_pass_even_without_colour(show, gallery):
    page = show(gallery)
    signs = page.locator("#matrix .pill").evaluate_all(
        "pills => Object.fromEntries(pills.map(p => [p.textContent, getComputedStyle(p, '::before').content]))"
    )
    assert len(set(signs.values())) == len(OUTCOMES)
    expect(page.locator("#matrix tr", has_text="argsort")).to_contain_text("partly checked")
    expect(opened(page, "argsort")).to_contain_text("Not checked: backward")
    expect(opened(page, "flash")).to_contain_text("this kernel needs CUDA")


def test_a_failure_leads_with_diagnosis_shape_and_command_and_then_draws(show, gallery):
    page = show(gallery, permissions=["clipboard-read", "clipboard-write"])
    result = opened(page, "tiled_kernel")
    assert result.locator("h3, figcaption strong").all_text_contents() == [
        "Diagnosis", "Smallest example found", "Repeat it", "Error against the budget", "Where the error lies",
        "Error by layer, forward", "Error by layer, backward", "Error by rank",
    ]  # fmt: skip
    assert result.locator(".by-forward .first").get_attribute("title").startswith("layers.2.up: output")
    expect(result.locator(".by-rank .over th")).to_have_text(["rank 1"])
    result.get_by_role("button", name="Copy").click()
    expect(result.locator(".copy")).to_have_text(["Copied", "Copy"])
    expect(result.locator("details .command")).to_contain_text("--parity-replay=batch=1,seq=22,hidden=32,seed=")
    (command,) = (each.failure.command for each in gallery.results if each.case == "tiled_kernel")
    assert page.evaluate("navigator.clipboard.readText()") == command
    assert opened(page, "ring_cache").locator(".by-step .first").get_attribute("title").startswith("position 8")


def test_the_heat_map_paints_the_wrong_rows_and_bars_cross_the_budget_line(show, gallery):
    result = opened(show(gallery), "tiled_kernel")
    result.locator(".heat svg").scroll_into_view_if_needed()
    rows = result.locator(".heat svg").evaluate(
        """svg => Array.from({length: 22}, (_, row) => {
            const box = svg.getBoundingClientRect();
            const hits = document.elementsFromPoint(box.x + 5, box.y + 1 + (box.height - 2) * (row + .5) / 22);
            return hits.find(hit => hit.matches("path:not(.grid)")).getAttribute("class") >= "h3";
        })"""
    )
    assert rows == [False] * 16 + [True] * 6
    line = result.locator(".by-rank .axis span").bounding_box()
    right, wrong = (bar.bounding_box() for bar in result.locator(".by-rank i").all())
    assert right["x"] + right["width"] < line["x"] + line["width"] / 2 < wrong["x"] + wrong["width"]


def test_a_pass_shows_its_floor_shapes_and_experts(show, gallery):
    (stored,) = (result for result in gallery.results if result.case == "scatter")
    result = opened(show(gallery), "scatter")
    expect(result.locator(".numbers")).to_contain_text(f"floor{percent(stored.detection_floor)}in {stored.floor_at}")
    expect(result.locator(".tried tr").first.locator("td")).to_have_text([str(s["tokens"]) for s in stored.shapes])
    expect(result.locator(".loads i")).to_have_text([str(count) for count in stored.details["tokens_per_expert"][0]])


def test_filters_and_search_narrow_the_matrix_and_the_list(show, gallery):
    page = show(gallery)
    page.get_by_label("3 failed").check()
    page.get_by_label("1 skipped").check()
    assert cases(page) == ["ring_cache", "no_zero_grad", "tiled_kernel", "flash"]
    page.get_by_label("Backend", exact=True).select_option("local")
    assert cases(page) == ["ring_cache", "no_zero_grad", "flash"]
    expect(page.locator("#matrix tbody tr:visible")).to_have_count(3)
    page.get_by_role("button", name="Show all").click()
    expect(page.locator(SHOWN)).to_have_count(13)
    page.get_by_role("searchbox").fill("RANKS disagree")
    expect(page.locator(f"{SHOWN} > summary strong")).to_have_text(["tiled_kernel"])
    page.get_by_role("searchbox").fill("no such thing")
    expect(page.locator("#shown")).to_contain_text("0 of 13 results match.")


def test_the_keyboard_alone_finds_opens_and_closes_a_result(show, gallery):
    page = show(gallery)
    page.keyboard.type("/softmax[")
    expect(page.locator(SHOWN)).to_have_count(1)
    for _ in range(5):
        if not page.locator("#matrix a:focus").count():
            page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(f"{RESULTS} > summary:focus")).to_contain_text("softmax")
    expect(page.locator(":target .numbers")).to_be_in_viewport()
    page.keyboard.press("Enter")
    expect(page.locator(":target .numbers")).to_be_hidden()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_contrast_and_fits_a_phone(show, gallery, scheme):
    page = show(gallery, color_scheme=scheme, viewport={"width": 360, "height": 740})
    page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert max(page.locator("#matrix .pill").evaluate_all("ps => ps.map(p => p.getBoundingClientRect().right)")) < 360
    page_light, faint = page.evaluate(
        """() => {
            const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
            const light = colour => {
                pen.fillStyle = colour;
                pen.fillRect(0, 0, 1, 1);
                const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map(c => ((c / 255 + .055) / 1.055) ** 2.4);
                return .2126 * r + .7152 * g + .0722 * b + .05;
            };
            const behind = node => {
                const colour = getComputedStyle(node).backgroundColor;
                return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : light(colour);
            };
            const texts = [...document.querySelectorAll("body :not(script, .loads *)")].filter(n => n.innerText);
            const contrast = node => Math.abs(Math.log(light(getComputedStyle(node).color) / behind(node)));
            return [behind(document.body), texts.filter(n => contrast(n) < Math.log(4.5)).map(n => n.innerText)];
        }"""
    )
    assert (page_light > 0.5, faint) == (scheme == "light", [])


def test_it_can_be_read_without_javascript(show, gallery):
    page = show(gallery, java_script_enabled=False)
    expect(page.locator(".findings").first).to_be_visible()
    expect(page.get_by_role("searchbox")).to_be_hidden()
    page.locator(f"{RESULTS} > summary", has_text="softmax").click()
    expect(page.locator(".numbers:visible")).to_have_count(1)


MARKUP = "</script></pre>\"'><img src=x> <mark>é&amp;{{ 1 }}"


def marked_up(value, key=None):
    if isinstance(value, dict):
        free = key in ("example", "points", "not_checked", "logs", "options", "shapes", "environment")
        return {name + MARKUP * free: marked_up(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [marked_up(item, key) for item in value]
    return value + MARKUP if isinstance(value, str) and key != "status" else value


@pytest.mark.parametrize("most_plain", [0, pages.MOST_PLAIN])
def test_users_text_stays_text(show, gallery, monkeypatch, most_plain):
    monkeypatch.setattr(pages, "MOST_PLAIN", most_plain)
    extras = {"logs": {"rank 0": ""}, "notes": [""], "options": {"bias": ""}, "details": {MARKUP: [""]}}
    results = [Result.from_dict(marked_up(result.to_dict() | extras)) for result in gallery.results]
    one = Report(environment=marked_up(gallery.environment, "environment"), results=results)
    report = merge({MARKUP: one, "empty" + MARKUP: Report(environment={MARKUP: MARKUP}, results=[])})
    page = show(report, changes(report.results, [replace(results[0], id=MARKUP)]))
    page.locator(RESULTS).evaluate_all("all => all.forEach(details => details.open = true)")
    expect(page.locator(".body")).to_have_count(13)
    expect(page.locator("img, mark")).to_have_count(0)
    expect(page.locator(".findings li").first).to_contain_text(MARKUP)
    page.get_by_role("searchbox").fill(MARKUP)
    expect(page.locator(SHOWN)).to_have_count(13)


def test_a_link_opens_its_result_in_a_large_report_too(show, gallery, monkeypatch):
    monkeypatch.setattr(pages, "MOST_PLAIN", 1)
    report = merge({f"job{number:02}": gallery for number in range(12)})
    page = show(report)
    page.get_by_label("Job", exact=True).select_option("job07")
    result = opened(page, "softmax")
    expect(result.locator("summary").first).to_contain_text("job07")
    expect(result.locator(".link")).to_contain_text("softmax[local-float32]")
    link = result.locator(".link").get_attribute("href")
    assert page.url.endswith(link)
    later = show(merge({"job07": gallery, "other": gallery}), fragment=link)
    expect(later.locator(":target .numbers")).to_be_in_viewport()


def test_a_baseline_leads_to_the_new_failure(show, gallery):
    before = [replace(r, status="passed") if r.case == "ring_cache" else r for r in gallery.results]
    page = show(gallery, changes(gallery.results, before))
    expect(page.locator("#changes summary")).to_have_text(["New failures 1"])
    page.locator("#changes a").click()
    expect(page.locator(":target > summary")).to_contain_text("ring_cache kernels · local · fp32 new")


def test_an_empty_or_unfinished_report_says_so(show):
    page = show(Report(complete=False, environment={}, results=[]))
    expect(page.locator("h1")).to_have_text("No parity item ran")
    expect(page.locator("header")).to_contain_text("The run was cut short")


WIDE = {"viewport": {"width": 1280, "height": 800}}


def stored(gallery, case):
    return next(result for result in gallery.results if result.case == case)


def test_the_first_screen_has_each_backend_and_the_reasons_for_skips(show, gallery):
    page = show(gallery, **WIDE)
    for row, text in (("#backends tr >> nth=0", "localcpu (partly emulated)2 failed"), ("#skips li", "needs CUDA")):
        expect(page.locator(row)).to_be_in_viewport(ratio=1)
        expect(page.locator(row)).to_contain_text(text)
    expect(page.locator("#backends th")).to_have_text(["local", "moe", "tp"])


def test_every_cell_of_the_matrix_is_used_and_stays_in_view_under_the_keyboard(show, gallery):
    page = show(gallery, **WIDE)
    expect(page.locator("#matrix td:empty")).to_have_count(0)
    page.locator("#matrix a").first.focus()
    for _ in gallery.results:
        expect(page.locator("#matrix a:focus")).to_be_in_viewport(ratio=1)
        assert page.locator(":focus").evaluate(
            """link => {
                const box = link.getBoundingClientRect();
                return link.contains(document.elementFromPoint(box.x + 9, box.y + 9));
            }"""
        )
        page.keyboard.press("Tab")


def test_weak_passes_are_counted_and_name_the_tensor_that_sets_their_floor(show, gallery):
    sound = stored(gallery, "softmax")
    tensors = [replace(sound.tensors[0], tensor=f"t{n}", allowed=0.3 if n == 250 else 0.01) for n in range(300)]
    weak = replace(sound, id="weak", case="blurred", detection_floor=0.3, floor_at="t250", tensors=tensors)
    page = show(replace(gallery, results=[*gallery.results, weak]))
    page.get_by_label("1 weak pass").check()
    assert cases(page) == ["blurred"]
    result = opened(page, "blurred")
    expect(result.locator(".numbers")).to_contain_text("30%in t250")
    expect(result.locator(".headroom th")).to_have_count(300)
    expect(result.locator(".headroom th").first).to_have_text("t250")


def test_the_search_finds_every_failing_tensor_a_diagnosis_and_a_reason(show, gallery):
    page = show(gallery)
    tensors = [comparison.tensor for comparison in stored(gallery, "tiled_kernel").failure.comparisons]
    wanted = dict.fromkeys(tensors, "tiled_kernel") | {"missing zero_grad()": "no_zero_grad", "needs CUDA": "flash"}
    for words, case in wanted.items():
        page.get_by_role("searchbox").fill("no such thing")
        expect(page.locator(SHOWN)).to_have_count(0)
        page.get_by_role("searchbox").fill(words)
        expect(page.locator(SHOWN, has=page.get_by_text(case, exact=True))).to_have_count(1)


def test_the_counts_follow_a_filter_and_the_address_keeps_the_view(show, gallery):
    page = show(gallery)
    page.get_by_label("Backend", exact=True).select_option("tp")
    page.get_by_role("searchbox").fill("tiled")
    expect(page.get_by_label("0 passed")).to_have_count(1)
    page.get_by_label("1 failed").check()
    page.reload()
    expect(page.locator(f"{SHOWN} > summary strong")).to_have_text(["tiled_kernel"])
    expect(page.get_by_label("1 failed")).to_be_checked()
    expect(page.locator("#backends .pill:visible")).to_have_text(["1 failed"])


def test_the_address_is_that_of_the_result_in_view(show, gallery):
    page = show(gallery)
    opened(page, "softmax")
    other = page.locator(RESULTS, has_text="scatter")
    other.locator("summary").first.click()
    assert page.url.endswith(f"#{other.get_attribute('id')}")
    expect(page.locator("#unknown")).to_be_hidden()
    expect(show(gallery, fragment="#r-gone").locator("#unknown")).to_be_visible()


def test_a_failure_has_one_count_of_its_tensors_and_an_exact_pass_says_so(show, gallery):
    page = show(gallery)
    result = opened(page, "tiled_kernel")
    result.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
    assert re.findall(r"(\d+) (?:more )?(?:tensors|comparisons|mismatches)", result.inner_text()) == ["50"]
    expect(page.locator(RESULTS, has_text="argsort").locator(".gist")).to_have_text("exact")


def test_a_heat_map_names_its_axes_and_the_cell_under_the_pointer_or_the_focus(show, gallery):
    heat = opened(show(gallery), "tiled_kernel").locator("figure.heat")
    expect(heat).to_contain_text(re.compile("seq .dim 1.*hidden .dim 2", re.DOTALL))
    heat.locator("svg").focus()
    for key in ["ArrowDown"] * 17 + ["ArrowRight"] * 2:
        heat.locator("svg").press(key)
    expect(heat.locator(".readout")).to_have_text(re.compile(r"\[0, 17, 2\]: [\d,.]+. its budget"))
    heat.locator("svg").hover(position={"x": 3, "y": 3})
    expect(heat.locator(".readout")).to_have_text(re.compile(r"\[0, 0, 0\]: \d+% of its budget"))


def test_a_pass_draws_its_layers_and_training_draws_its_steps(show, gallery):
    page = show(gallery)
    layers = opened(page, "same_layers").locator(".by-forward .chart")
    assert (layers.locator("i").count() > 16, layers.locator(".over").count()) == (True, 0)
    steps = opened(page, "no_zero_grad").locator(".steps tr:has(.over)")
    expect(steps.locator("th")).to_have_text(["step 2", "step 3"])


def test_a_copied_command_repeats_the_failure(show, gallery):
    page = show(gallery, permissions=["clipboard-read", "clipboard-write"])
    opened(page, "ring_cache").get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    command = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    run = subprocess.run([sys.executable, "-m", *command], cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert (run.returncode, "first diverges at position 8" in run.stdout) == (1, True), run.stdout + run.stderr


def test_a_report_of_the_first_release_merges_into_the_page(show, gallery):
    page = show(merge({"old": read_report(ROOT / "tests" / "released" / "report.json"), "new": gallery}))
    page.get_by_role("searchbox").fill("diverges is down")
    expect(page.locator(f"{SHOWN} > summary", has_text="· old").first).to_be_visible()


def travel(page, step):
    page.evaluate(f"history.go({step})")


def summary(page, case):
    return page.locator(f"{RESULTS} > summary", has_text=case)


@in_firefox_too
def test_back_and_forward_show_what_the_address_says(show, gallery):
    page = show(gallery)
    backend = page.get_by_label("Backend", exact=True)
    backend.select_option("tp")
    opened(page, "same_layers")
    backend.focus()
    backend.select_option("moe")
    expect(page.locator(f"{SHOWN} > summary strong")).to_have_text(["scatter"])
    travel(page, -1)
    expect(backend).to_have_value("tp")
    expect(summary(page, "same_layers")).to_be_focused()
    assert "backend=tp" in page.evaluate("location.search")
    assert cases(page) == ["tiled_kernel", "tanh_gelu", "same_layers"]
    travel(page, -1)
    expect(page.locator("#matrix tr", has_text="same_layers").get_by_role("link")).to_be_focused()
    expect(page.locator(".numbers:visible")).to_have_count(0)
    travel(page, 2)
    expect(backend).to_have_value("moe")
    expect(backend).to_be_focused()
    assert cases(page) == ["scatter"]


@in_firefox_too
def test_the_link_and_the_history_follow_the_open_results(show, gallery):
    page = show(gallery)
    for case in ("softmax", "scatter", "ring_cache", "scatter"):
        summary(page, case).click()
    shared = show(gallery, fragment=page.evaluate("location.search + location.hash"))
    expect(summary(shared, "softmax")).to_be_focused()
    for view in (page, shared):
        assert view.locator(f"{RESULTS}[open] > summary strong").all_inner_texts() == [
            "no_zero_grad", "tiled_kernel", "reshape", "zeros", "softmax",
        ]  # fmt: skip
    travel(page, -1)
    expect(page.locator(".numbers:visible")).to_have_count(2)
    travel(page, -3)
    expect(page.locator(".numbers:visible")).to_have_count(0)
    expect(page.locator(f"{RESULTS}[open]", has_text="ring_cache")).to_have_count(1)


@in_firefox_too
def test_skips_and_cells_count_only_what_the_filters_leave(show, gallery):
    flash, softmax = stored(gallery, "flash"), stored(gallery, "softmax")
    more = [replace(flash, id=f"s{n}", backend="tp", backend_label="tp2") for n in range(2)]
    more += [replace(softmax, id=f"{softmax.id}{word}") for word in ("alpha", "beta")]
    page = show(replace(gallery, results=[*gallery.results, *more]))
    cell = page.locator("#matrix tr", has_text="softmax").locator(".pill")
    expect(page.locator("#skips li")).to_have_text("3 local, tp: this kernel needs CUDA")
    expect(cell).to_have_text("3 passed")
    page.get_by_label("Backend", exact=True).select_option("tp")
    expect(page.locator("#skips li")).to_have_text("2 tp: this kernel needs CUDA")
    page.get_by_role("button", name="Show all").click()
    page.get_by_role("searchbox").fill("alpha")
    expect(cell).to_have_text("1 passed")
    expect(page.locator("#skips")).to_be_hidden()


@in_firefox_too
def test_partial_passes_notes_and_emulation_can_be_found(show, gallery):
    noted = replace(stored(gallery, "softmax"), id="noted", case="noted", notes=["It has a zeppelin."])
    page = show(replace(gallery, results=[*gallery.results, noted]))
    partial = [result.case for result in gallery.results if result.is_partial]
    page.get_by_label(f"{len(partial)} partial passes").check()
    assert sorted(cases(page)) == sorted(partial)
    page.get_by_role("button", name="Show all").click()
    expect(opened(page, "interpreted")).to_contain_text("Torch stands in for the kernel.")
    page.get_by_role("searchbox").fill("zeppelin")
    expect(page.locator(f"{SHOWN} > summary strong")).to_have_text(["noted"])


@in_firefox_too
def test_pictures_show_the_evidence_for_the_text(show, gallery):
    page = show(gallery)
    result = opened(page, "tiled_kernel")
    wrong, total = map(int, re.search(r"Mismatch in (\d+) of (\d+) tensors", result.inner_text()).groups())
    bars = result.locator(".budgets details")
    assert (bars.locator("tr.over").count(), bars.locator("tr:not(.axis)").count()) == (wrong, total)
    expect(result.locator(".findings")).to_contain_text("diverges is layers.2.up")
    marked = result.locator(".chart .over").evaluate_all("bars => bars.map(bar => bar.title)")
    assert marked
    assert all("layers.2.up" in title for title in marked)
    cache = opened(page, "ring_cache")
    position = re.search(r"first diverges at (position \d+)", cache.inner_text())[1]
    assert cache.locator(".by-step .first").get_attribute("title").startswith(f"{position}:")


@in_firefox_too
def test_a_tap_reads_out_the_cell_under_it(show, gallery, browser):
    has_touch = browser.browser_type.name == "chromium"
    heat = opened(show(gallery, has_touch=has_touch), "tiled_kernel").locator("figure.heat")
    svg = heat.locator("svg")
    svg.scroll_into_view_if_needed()
    box = svg.bounding_box()
    x, y = box["width"] - 4, box["height"] - 4
    if has_touch:
        svg.tap(position={"x": x, "y": y})
    else:
        svg.dispatch_event("pointerdown", {"clientX": box["x"] + x, "clientY": box["y"] + y, "pointerType": "touch"})
        svg.focus()
    expect(heat.locator(".readout")).to_contain_text("[0, 21, 31]")


@in_firefox_too
def test_no_table_spills_out_of_its_card(show, gallery):
    sound = replace(stored(gallery, "interpreted"), suite="wide", case="a_case_with_a_long_name" * 3)
    columns = [(f"backend{n}-isolated", dtype) for n in range(4) for dtype in ("float32", "bfloat16")][:7]
    wide = [replace(sound, id=f"{b}{d}{n}", backend_label=b, dtype=d) for b, d in columns for n in range(12)]
    page = show(replace(gallery, results=[*gallery.results, *wide]))
    page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
    for width in (500, 737, 800, 920, 961, 1100, 1217, 1300):
        page.set_viewport_size({"width": width, "height": 800})
        spilled = page.locator(".card, figure").evaluate_all(
            "all => all.filter(box => box.scrollWidth > box.clientWidth + 1).map(box => box.innerText.slice(0, 30))"
        )
        assert (width, spilled) == (width, [])


@in_firefox_too
def test_a_link_with_an_unknown_filter_says_so(show, gallery):
    page = show(gallery, fragment="?backend=tpu&outcome=failed&colour=red&dtype=float32")
    expect(page.locator("#unknown-filter")).to_contain_text("asks for backend=tpu and colour=red, which")
    expect(page.locator(SHOWN)).to_have_count(3)
    page.get_by_label("Backend", exact=True).select_option("tp")
    expect(page.locator("#unknown-filter")).to_be_hidden()
