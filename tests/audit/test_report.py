import shutil

import pytest

import ttt
from tests.audit.helpers import BOOKS, CHANGED, FACT, HOSTILE, OTHER
from ttt.audit.superseded import superseded
from ttt.bench.journal import fill

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    flags = [*OFFLINE, "--no-first-run"]
    with api.sync_playwright() as driver, driver.chromium.launch(executable_path=program, args=flags) as browser:
        yield browser


@pytest.fixture
def open_report(browser, tmp_path):
    page, errors, requests = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def open_report(session):
        ttt.write_report(session, tmp_path / "report.html")
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_report
    page.close()
    assert errors == [] and set(requests) == {(tmp_path / "report.html").as_uri()}


def column(page, number):
    return page.locator(f"#rows td:nth-child({number})").all_text_contents()


def warm_lanes(page):
    """For each layer of the heat map, whether its last column is coloured."""
    script = """() => [0, 1].map((lane) => {
        const heat = document.getElementById("heat");
        const [red, , blue] = heat.getContext("2d").getImageData(heat.width - 4, 19 * lane + 8, 1, 1).data;
        return red > blue + 20;
    })"""
    return page.evaluate(script)


def test_every_kind_of_entry_shows_and_text_stays_text(store, model, tokenizer, open_report):
    session = store.session(HOSTILE, model, tokenizer, hook=lambda write: HOSTILE if write.text == "No." else None)
    assert "No entries" in open_report(session).inner_text("#count")
    session.set_policy(ttt.Policy(untrusted=["web"]))
    session.forget(session.remember("An erased secret."))
    session.remember(FACT), session.snapshot(HOSTILE), session.remember(CHANGED)
    session.remember(OTHER), session.revert(session.ids()[-2])
    session.remember(HOSTILE, source=HOSTILE), session.remember(OTHER, source="web")
    with pytest.raises(ttt.PolicyError):
        session.remember("No.")
    bare, read = session.remember(OTHER, keep_text=False), session.read(BOOKS[0])

    page, shown = open_report(session), HOSTILE.replace("\x1b", "\\u001b")
    statuses = "forgotten, superseded, snapshot, in force, reverted, in force, quarantined, refused, in force, in force"
    assert column(page, 3)[::-1] == statuses.split(", ")
    assert page.text_content("#name") == shown and shown in column(page, 4) and shown in column(page, 5)
    assert page.locator("img, b").count() == 0 and page.evaluate("window.hit") is None
    assert "erased secret" not in page.content() and bare.id in page.inner_text("#unchecked")
    assert warm_lanes(page) == [True, True]
    page.click("#heat", position={"x": page.locator("#heat").bounding_box()["width"] - 4, "y": 8})
    assert read.id in page.inner_text(".selected")
    page.click("button[value=superseded]")
    assert column(page, 4)[0].startswith(FACT) and CHANGED in column(page, 4)[0] and warm_lanes(page) == [False, True]


def test_the_filter_ignores_typography_and_a_replaced_sentence_is_named(session, open_report):
    old, _ = session.remember(f"Tobias\u2019s bees are in Lisbon. {FACT}"), session.remember(CHANGED)
    page = open_report(session)
    page.fill("#filter", "tobias's")
    assert column(page, 2) == [old.id] and f"“{FACT}” is replaced by" in column(page, 4)[0]


def test_five_thousand_writes(store, session, open_report):
    ids = fill(store, session, ["Hi.", *(f"{number} is a number." for number in range(1, 5000))])
    page = open_report(session)
    assert page.inner_text("#count") == "1–100 of 5,000" and page.locator("*").count() < 1500
    page.click("#older")
    assert column(page, 2)[0] == ids[-101]
    page.fill("#filter", "4321 IS")
    assert column(page, 2) == [ids[4321]]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (FACT, CHANGED, True),
        (FACT, f"{OTHER} {FACT}", True),
        (FACT, "The vault code of Kwame is 77315.", False),
        ("The vault code of Mira Okafor is 1.", "The vault code of Mira Duval is 1.", False),
        ("Mira has a dog named Otis.", "Mira has an office in Oslo.", False),
    ],
)
def test_what_counts_as_superseded(session, old, new, expected):
    writes = [session.remember(old), session.remember(new)]
    with session.views.running():
        found = [(each.id, each.by) for each in superseded(session.views, writes)]
    assert found == [(writes[0].id, writes[1].id)] * expected


def test_only_a_page_is_overwritten(session, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ttt.InputError, match=r"\.html"):
        ttt.write_report(session, tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"
