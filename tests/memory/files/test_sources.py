import pytest

from ttt.errors import InputError
from ttt.memory.files import sources


@pytest.mark.parametrize("text", ["# Not a heading\n* kept *\n", "[12:30] Mira: hello", '{"a": 1}', "[1, 2]", "<b>"])
def test_plain_text_is_unchanged(read, text):
    assert read("notes.txt", text) == text


def test_plain_text_falls_into_paragraphs(contents):
    assert contents("a", "\nOne\nline.\n \n\nTwo.\n").passages == ["One\nline.", "Two."]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'plant,height,note\nFig,"1,5","Likes ""sun""; hates frost"\n\n,,\nYew,9\n'),
        ("a.csv", 'sep=;\nplant;height;note\nFig;1,5;"Likes ""sun""; hates frost"\nYew;9;\n'),
        ("a.tsv", 'plant\theight\tnote\nFig\t1,5\tLikes "sun"; hates frost\nYew\t9\t\n'),
    ],
    ids=range(3),
)
def test_each_row_of_a_table_takes_its_headings(contents, name, text):
    rows = ['plant: Fig; height: 1,5; note: Likes "sun"; hates frost', "plant: Yew; height: 9"]
    assert contents(name, text).passages == rows


def test_a_table_with_a_title_or_of_chat_turns(contents):
    assert contents("a.csv", "My garden,\n\nplant,height\nFig,2").passages == ["My garden", "plant: Fig; height: 2"]
    found = contents("a.csv", "Role,Content\nuser,I grow figs.\nassistant,You grow yews.")
    assert (found.passages, found.left_out) == (["I grow figs."], {"turns by assistant": 1})


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.rtf", r"{\rtf1 Hello\par}", "rich text"),
        ("a.txt", r"{\rtf1 Hello\par}", "rich text"),
        ("notes", '<?xml version="1.0"?><note>Hello</note>', "XML"),
        ("a.eml", "From: ida\n\nH=C3=A9llo", "email"),
        ("a.csv", "a,b\n1,2\n3,4\n5,6,7", "line 4: more cells than the CSV has headings"),
        ("a.csv", 'a,b\n1,"2\n3,4', "not valid CSV"),
        ("a.csv", "Here it is:\n\n```csv\na,b\n1,2\n```", "line 3: this is Markdown.s code fence"),
        ("a.csv", ",,\n,,", "nothing to remember"),
        ("a.md", "---\ntitle: x\n---\n<!-- soon -->\n", "nothing to remember. Left out: 1 block of front matter"),
        ("a.html", "<!-- soon -->", "nothing to remember"),
        ("a.md", "> " * 500 + "deep", "nesting"),
        ("a.html", "<div>" * 5000 + "deep", "nesting"),
        ("a.md", "x" * (sources.MAX_MARKUP + 1), "over the limit of 4,194,304 characters of Markdown"),
    ],
    ids=range(13),
)
def test_what_cannot_be_read_right_is_refused_by_name(read, name, text, message):
    with pytest.raises(InputError, match=f"{name}'.* {message}"):
        read(name, text)


def test_long_headings_cannot_swell_a_table(read):
    with pytest.raises(InputError, match="with its headings in each row"):
        read("a.csv", "h" * 50_000 + ",b\n" + "1,2\n" * 2000)


@pytest.mark.parametrize("headings", ["Speaker,Text", "role,message", "sender,content"])
def test_a_table_of_turns_under_other_headings(contents, headings):
    found = contents("a.csv", f"{headings}\nUser,I grow figs.\nAssistant,You grow yews.")
    assert (found.passages, found.left_out) == (["I grow figs."], {"turns by assistant": 1})


def test_a_table_of_people_with_roles_is_no_chat(contents):
    found = contents("a.csv", "name,role\nIda,user\nOlle,assistant")
    assert found.passages == ["name: Ida; role: user", "name: Olle; role: assistant"]


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("Item;Price, EUR\nTea;1,50\nCake;2,75", "Item: Cake; Price, EUR: 2,75"),
        ("Prices, March\nItem;Price, EUR;Note\nTea;1,50\nCake;2,75;new", "Item: Cake; Price, EUR: 2,75; Note: new"),
        ("Last, first, title\tRoom\nBerg, Ida, Dr\t4", "Last, first, title: Berg, Ida, Dr; Room: 4"),
        ("Last, first|Room\nBerg, Ida|4", "Last, first: Berg, Ida; Room: 4"),
        ('Name,"Tags; more"\nIda,"a;b"', "Name: Ida; Tags; more: a;b"),
        ("Name,Tags\nIda,a;b\nOlle,c;d", "Name: Olle; Tags: c;d"),
        ("sep=,\nName,a;b\nIda,c;d", "Name: Ida; a;b: c;d"),
    ],
    ids=range(7),
)
def test_marks_in_cells_do_not_hide_the_delimiter(contents, text, row):
    assert contents("a.csv", text).passages[-1] == row
