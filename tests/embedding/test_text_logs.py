"""Text as people save it reads as a clean file does, or is refused with the option that helps."""

import csv
import io
import random

import pytest

from perfrecipes import embedding
from perfrecipes.embedding._read import text

MISSING = "the id is missing; if an empty cell means no lookup, pass --empty-bags"
AGENT = "Mozilla/5.0 (Linux; U; Android 4; en-us; X)"


def rows(pattern, header=""):
    return header + "".join(pattern.format(id) + "\n" for id in (20, 40, 60))


@pytest.fixture
def read(tmp_path):
    def ids(content, size=1000, **options):
        (tmp_path / "log.csv").write_bytes(content.encode())
        log = embedding.read_log(tmp_path / "log.csv", 10**7, size, **options)
        return [batch[0].tolist() for batch in log]

    return ids


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (rows("{}," + AGENT, "item,agent\n"), {}),
        (rows("{}," + AGENT), {}),
        (rows("{},1;2;3;4;5;6", "Weekly report\nitem,history\n"), {"columns": "item"}),
        (rows("{},1;2;3;4;5;6", "item,history\n"), {"columns": "1"}),
        (rows("{}\t1,2,3,4,5,6"), {"columns": "1"}),
        (rows("{},Toy Story (1995),Comedy|Drama|War|Family"), {}),
        (rows("1,5;{};2,25"), {"columns": "2"}),
        (rows("2026-01-02 10:11:12,{}", "time,item\n"), {}),
        (rows('x, "a, b", {}', "tag, note, item\n"), {}),
        (rows('5" disk,{}', "name,item\n"), {}),
        (rows('"Dear Bob,\nthanks",{}', "note,item\n"), {}),
        (rows('"{}","a ""b"""', '"item","note"\n'), {}),
        (rows("a;{}", "sep=;\nname;item\n"), {}),
        (rows("a,{}", "Week 3 report\n\n"), {}),
        (rows("a,{}", "Product,Lookup\nname,item\n"), {}),
        (rows("{}", "Lookups of week 3\nitem\n"), {}),
        (rows("a {}", "name item\n").replace(" ", " \t "), {}),
        (rows("a,{},", "name,item\n") + ",,\n", {}),
        ("item,note\n20\n40,x\n60,y,,\n", {}),
        ("tag,item\n# 1 seller,20\n# a comment\nb,40\nc,60\n", {}),
        ("\\N,20,\n3,40,1\n5,60,1\n", {"columns": "2"}),
        (rows("7,{},9", ",0,1\n"), {"columns": "2"}),
        ("item\n20\n\ufeffitem\n40\n\ufeffitem\n60", {}),
        ("ids\n20,40,60\n", {}),
        ("C1,C2\n14,ff\n28,ab\n3c,cd\n", {"columns": "1", "hex": True}),
        ("label,ad\n0,14\n1,28\n0,3c\n", {"columns": "2", "hex": True}),
        ("C1\n14\n28\n3c\n", {"hex": True}),
        ("sep=,\n" + rows("a,{}"), {}),
        ("20,a\n40,b\t7\n60,c\n", {}),
        ('"20","40"\n"60",""\n', {"bag_per_line": True}),
        ('"20";"40";"60"', {}),
        ("2.000E+01\n4.000E+01\n6e1\n", {}),
        (rows("1~{}"), {"columns": "2", "separator": "~"}),
        (rows("1→{}"), {"columns": "2", "separator": "→"}),
        (rows("1\t{}"), {"columns": "2", "separator": "tab"}),
        (rows("{}", "0\n"), {"header": True}),
        (rows("{}", "1\n2\n0\n"), {"header": True, "skip": 2}),
    ],
)
def test_an_ordinary_file(read, content, options):
    assert read(content, **options) == [[20, 40, 60]]


@pytest.mark.parametrize(
    ("content", "options", "cause", "remedy"),
    [
        (rows("1,{},10;11"), {"columns": "2"}, "--separator", {"separator": ","}),
        (rows("1,{}", "0,1\n"), {"columns": "2"}, "line 1 .*--header", {"header": True}),
        (rows("1,{}", "user,2024\n"), {"columns": "2"}, "--header", {"header": True}),
        ("x,20\n1,40\n2,60\n", {"columns": "2"}, "--no-header", {"header": False}),
        (rows("{}", "Export\nsku\n"), {}, "line 2.*--skip 2", {"skip": 2}),
        (rows("{}", "2026\n\nitem\n"), {}, "line 3.*--skip 3", {"skip": 3}),
        ('id,note\n20,"5 inch\n40,b\n60,7 inch"\n', {}, "line 2.*--no-quotes", {"quotes": False}),
        ('id,note\n20,"5 inch\n40,b\n60,c\n', {}, "line 2 never closes", {"quotes": False}),
        (rows('{},"12, Main St\nTown"', "id,address\n"), {}, "--quotes", {"quotes": True}),
        (rows("{}.000"), {}, "line 1.*--decimal", {"decimal": "."}),
        (rows("1,{}", "user,item\n"), {}, "--column", {"columns": "item"}),
    ],
)
def test_an_ambiguous_file_is_refused_until_the_option_is_given(
    read, content, options, cause, remedy
):
    with pytest.raises(ValueError, match=cause):
        read(content, **options)
    assert read(content, **options, **remedy) == [[20, 40, 60]]


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        ("zz,0a\n1f,0b\n2e,0c\n", {"columns": "2", "hex": True}, "--header"),
        (rows("a,{}", "name,item\n") + "Total,120\n", {}, "totals"),
        ('name,item\n"a\nb",1\nc,2\nd,3\ne,x\n', {}, "line 6, column 2"),
        ("bag,item\na,1\na,\nb,2\n", {"bag_column": "bag"}, "line 3, column 2: the id is missing"),
        ("a,NA\nb,2\nc,3\n", {}, "line 1, column 2"),
        ("a,\nb,2\nc,3\n", {}, "line 1, column 2: the id is missing"),
        ("item\n1,234\n5,678\n", {"columns": "1"}, "line 2 has 2 cells"),
        ("1\n2\n12 345\n3\n4\n", {}, "line 3"),
        ("1 2 3\n4 5\n6 7 8\n9 1 2\n", {"columns": "2"}, "line 2 has 2 cells"),
        ("1,2\n3,,4\n", {"bag_per_line": True}, "line 2, column 2: the id is missing"),
        ("1\n12345678901234567.0\n", {"modulo": True}, "lost its last digits"),
    ],
)
def test_no_wrong_id_is_read(read, content, options, cause):
    with pytest.raises(ValueError, match=cause):
        read(content, **options)


@pytest.mark.parametrize("mark", [" ", ",", ", ", ";", "\t"])
def test_a_bag_of_several_ids_may_come_late(read, monkeypatch, mark):
    monkeypatch.setattr(text, "_BLOCK", 50)
    found = read("7\n" * 300 + f"12{mark}345\n8\n", 1, bag_per_line=True)
    assert found == [[7]] * 300 + [[12, 345], [8]]


@pytest.mark.parametrize("seed", range(40))
def test_what_the_csv_module_writes_is_read_back(read, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(text, "_BLOCK", draw.choice([30, 200, 10_000]))
    notes = ["", "plain", AGENT, "a,b", "1;2;3", 'a "b"', "two\nlines", "# tag", "x|y", "é", "a\tb"]
    ids, at, out = [draw.randrange(10**6) for _ in range(60)], draw.randrange(3), io.StringIO()
    writer = csv.writer(
        out,
        delimiter=draw.choice(",;\t|"),
        quoting=draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
        lineterminator=draw.choice(["\n", "\r\n"]),
    )
    for id, others in [("item", ["a", "b"]), *((id, draw.choices(notes, k=2)) for id in ids)]:
        writer.writerow([*others[:at], id, *others[at:]])
    assert read(out.getvalue(), columns=draw.choice(["item", str(at + 1)])) == [ids]


def test_files_must_hold_the_same_tables(tmp_path):
    for name in "item", "Item ID", "user":
        (tmp_path / name).write_text(rows("{}", f"{name}\n"))
    assert len(list(embedding.read_log([tmp_path / "item", tmp_path / "Item ID"], 99, 1))) == 6
    files = [tmp_path / "item", tmp_path / "user"]
    with pytest.raises(ValueError, match=r"column 'user', unlike the column 'item'.*--skip"):
        embedding.read_log(files, 99, 1)
    assert len(list(embedding.read_log(files, 99, 1, skip=1))) == 6


@pytest.mark.parametrize("mark", ",;\t")
@pytest.mark.parametrize("column", ["item", "2"])
def test_a_first_column_may_be_headed_by_a_hash(read, mark, column):
    assert read(rows("7" + mark + "{}", f"#{mark}item\n"), columns=column) == [[20, 40, 60]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('item\n5\n""\n9\n', f"line 3, column 1: {MISSING}$"),
        ('item\n""\n5\n9\n', f"line 2, column 1: {MISSING}$"),
        (",item\n0,\n1,7.0\n2,9.0\n", f"line 2, column 2: {MISSING}$"),
        ("u,item\n0,NA\n1,7\n2,9\n", "'NA' is not a whole number$"),
        ('u,item\n1,"[5, 6]"\n2,"[7, 8]"\n', "if it is a list.*--bag-column$"),
    ],
)
def test_a_bad_id_near_the_top_is_not_to_be_skipped(read, content, cause):
    with pytest.raises(ValueError, match=cause):
        read(content, columns="item")


@pytest.mark.parametrize(
    "content", ['item\n5\n""\n9\n7\n', ",user,item\n0,1,5.0\n1,2,\n2,3,9.0\n3,4,7.0\n"]
)
def test_one_column_may_have_empty_bags(read, content):
    assert read(content, 2, columns="item", empty_bags=True) == [[5], [9, 7]]


def test_the_source_says_when_a_first_row_is_taken_for_ids(tmp_path):
    (path := tmp_path / "series.csv").write_text(rows("{}", "0\n"))
    assert "first row is read as ids" in embedding.read_log(path, 99, 1).source
    assert embedding.read_log(path, 99, 1, header=True).source == "column '0'"


def test_a_folder_is_called_one(tmp_path):
    with pytest.raises(ValueError, match=r"it is a folder\. Give its files"):
        embedding.read_log(tmp_path, 99, 1)
