"""Numbers, dates and extra lines as spreadsheets, reports and R write them."""

import csv
import datetime
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import headrace as hr
from headrace._cli.main import main
from headrace._recipe.config import Config
from headrace._recipe.infer import complete
from helpers import read_all

DAY = datetime.date(2026, 12, 31)
CLEAN = {"id": [1, 2, 3, 4], "site": ["a", "b", "c", "d"], "price": [1.5, 2.25, 3, 4]}
HEADER, BODY = "id,site,price\n", "1,a,1.5\n2,b,2.25\n3,c,3\n4,d,4\n"


@pytest.fixture
def text(tmp_path):
    def write(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode())
        return tmp_path / name

    return write


def column(*values, separator=","):
    out = io.StringIO()
    csv.writer(out, delimiter=separator).writerows([("n", "x"), *enumerate(values)])
    return out.getvalue()


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize(
    ("written", "numbers"),
    [
        *[([f"1{space}234,5", "7,5"], [1234.5, 7.5]) for space in " \u00a0\u202f"],
        (["1\u00a0234\u00a0567", "7"], [1234567, 7]),
        (["$19.99", "-$5", "$-6", "($1,234.50)", " $ -   "], [19.99, -5, -6, -1234.5, 0]),
        (["19,99\u00a0€", "1.234,00 €"], [19.99, 1234]),
        (["CHF 1'234.5", "CHF 2"], [1234.5, 2]),
        (["5%", "12.3 %", "-1%"], [0.05, 0.123, -0.01]),
        (["(12.5)", "12.5-", "\u22123", "+1.5"], [-12.5, -12.5, -3, 1.5]),
        (["₹12,34,567.50", "₹1"], [1234567.5, 1]),
        (["0,05", "1,5"], [0.05, 1.5]),
    ],
)
def test_numbers(text, written, numbers, separator):
    assert read_all(text(column(*written, separator=separator)))["x"] == numbers


@pytest.mark.parametrize(
    "word",
    ["USD5", "18-24", "1 2", "12 34 567", "1.2.10", "2026.1.2", "+49 170 123", "(-5)", "$", "May"],
)
def test_words_stay_words(text, word):
    assert read_all(text(column(word, word)))["x"] == [word, word]


@pytest.mark.parametrize(
    "written",
    [
        *["31.12.2026", "31/12/2026", "12/31/2026", "12-31-2026", "2026/12/31", "12/31/26"],
        *["Dec 31, 2026", "31 December 2026", "31-Dec-26", "Thu, Dec. 31st 2026", "31DEC2026"],
    ],
)
def test_dates(text, written):
    assert read_all(text(column(written)))["x"] == [DAY]


@given(
    st.lists(st.datetimes(datetime.datetime(1970, 1, 1), datetime.datetime(2060, 1, 1))),
    st.sampled_from(
        [
            "%d.%m.%Y %H:%M:%S",
            "%-m/%-d/%Y %-I:%M:%S %p",
            "%d/%m/%Y %H:%M:%S",
            "%a, %d %b %Y %H:%M:%S GMT",
            "%B %-d, %Y, %I:%M:%S%p",
            "%Y-%m-%d %H:%M:%S UTC",
        ]
    ),
)
def test_times_as_strftime_writes_them(text, times, pattern):
    times = [time.replace(microsecond=0) for time in [*times, datetime.datetime(2026, 12, 31)]]
    assert read_all(text(column(*(time.strftime(pattern) for time in times))))["x"] == times


@pytest.mark.parametrize(
    ("values", "message", "options", "result"),
    [
        (["03/04/2026"], "order.*date_order", {"date_order": "mdy"}, [datetime.date(2026, 3, 4)]),
        (["26/12/31"], "order.*date_order", {"date_order": "ymd"}, [DAY]),
        (["12.31.2026"], "order.*date_order", {"date_order": "mdy"}, [DAY]),
        (["1,2", "3,45", "7"], "list of ids", {"decimal": ","}, [1.2, 3.45, 7]),
        (["1,2", "7"], "list of ids", {"decimal": "."}, ["1,2", "7"]),
        (["123 456", "7"], "list of ids", {"decimal": "."}, [123456, 7]),
        (["31/12/2026", "12/31/2026"], "differ in the order", None, None),
        (["$5", "€5"], "another currency", None, None),
    ],
)
def test_a_doubt_stops_only_those_who_read_the_column(text, values, message, options, result):
    path = text(column(*values, separator="\t"))
    with pytest.raises(hr.DataError, match=f'column "x".*{message}'):
        read_all(path)
    assert read_all(path, fields=["n"]) == {"n": list(range(len(values)))}
    assert read_all(path, fields=[hr.Field("x", "str")]) == {"x": values}
    if options:
        assert read_all(path, csv=hr.Csv(**options))["x"] == result


def test_a_date_order_that_does_not_fit(text):
    with pytest.raises(hr.DataError, match="not in the order mdy"):
        read_all(text(column("31/12/2026")), csv=hr.Csv(date_order="mdy"))
    with pytest.raises(hr.ConfigError, match="date_order must be"):
        hr.Csv(date_order="day")


@pytest.mark.parametrize(
    "content",
    [
        HEADER + BODY + "Total,,10.75\n",
        HEADER + BODY + ",,\n,Grand Total:,10.75\n,,\n",
        HEADER + ",,EUR\n" + BODY,
        HEADER + "int,string,float\n" + BODY,
        "\ufeff" + HEADER + BODY.replace("3,c", '\ufeff"id","site","price"\n3,c'),
        HEADER + "[#],,[$]\n" + BODY.replace("3,c", f"\ufeff{HEADER}[#],,[$]\n3,c"),
    ],
)
def test_lines_that_are_no_rows(text, content):
    assert read_all(text(content)) == CLEAN


def test_totals_and_empty_rows_beyond_the_first_piece(text):
    path = text("id,n\n" + "7,1\n" * 400_000 + "Total,400000\n" + ",\n" * 700_000)
    [batch] = hr.Dataset(path, 10**6, csv=Config(labels="n").text_options(scored=True))
    np.testing.assert_array_equal(batch["id"], np.full(400_000, 7))


@pytest.mark.parametrize(
    ("content", "message", "option"),
    [
        (HEADER + BODY + ",,10.75\n", "line 6.*totals", "totals"),
        (HEADER + BODY + "Yhteensä,,10.75\n", "line 6.*totals", "totals"),
        (HEADER + BODY + "Average,,2.7\n", "line 6.*totals", "totals"),
        (HEADER + "Nummer,Ort,Preis\n" + BODY, "line 2.*units", "units"),
    ],
)
def test_lines_that_may_be_rows(text, content, message, option):
    with pytest.raises(hr.DataError, match=message):
        read_all(text(content))
    assert read_all(text(content), csv=hr.Csv(**{option: True})) == CLEAN
    assert len(read_all(text(content), csv=hr.Csv(**{option: False}))["id"]) == 5


@pytest.mark.parametrize(
    "content",
    ["a,b\nguest,x\n1,y\n2,z\n", "a,b\nx,1\ny,2\nz,3\n", "a,b\nTotal,1\nBP,2\nTotal,3\n"],
)
def test_rows_that_only_resemble_them(text, content):
    assert len(read_all(text(content))["a"]) == 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("guest,abc,0\n17,def,1\n18,ghi,0\n", "line 1.*header or a row"),
        ("guest,abc\n17,def\n18,abc\n", "line 1.*header or a row"),
        ('id\tq\tclick\n1\t"foo\t0\n2\tbar\t1\n3\tpipe 5"\t0\n4\tz\t1\n', "line 2.*quote=None"),
        ("a,b\n1,2\n\ufeffb,a\n3,4\n", "line 3.*another order"),
        ("id,price\n1,2,5\n2,3,5\n", "line 2.*3 fields"),
    ],
)
def test_refusals(text, content, message):
    with pytest.raises(hr.DataError, match=message):
        read_all(text(content))


def test_a_field_that_holds_lines_like_rows(text):
    path = text('id\tq\tn\n1\t"a\t0\n2\tb"\t1\n3\tc\t1\n')
    assert read_all(path, csv=hr.Csv(multiline=True))["q"] == ["a\t0\n2\tb", "c"]


def test_messages_name_the_fix_as_the_caller_sets_it(text, capsys):
    path = text("guest,0\n17,1\n")
    with pytest.raises(hr.DataError, match=r"hr\.Csv\(header=False\)"):
        read_all(path)
    with pytest.raises(hr.DataError, match=r"csv\.header=false"):
        read_all(path, csv=Config(labels="n").text_options())
    assert main(["inspect", str(path)]) == 2
    assert "--no-header" in capsys.readouterr().err


def inferred(path, **settings):
    return complete(Config(data=[str(path)], labels="click", **settings))[0]


@pytest.mark.parametrize("header", ['"x","click"', '"","x","click"'])
@pytest.mark.parametrize("name", ['"{}"', '"car {}"'])
def test_the_row_names_of_r_are_no_feature(text, header, name):
    rows = [f"{name.format(i + 1)},{i / 2},{i % 2}" for i in range(9)]
    config = inferred(text("\n".join([header, *rows])))
    assert (list(config.features), list(config.unused)) == (["x"], ["column_1"])


def test_a_repeated_title_is_no_header_of_r(text):
    path = text('"Daily report"\n"Daily report"\nx,click\n1,0\n2,1\n3,0\n')
    (batch,) = hr.Dataset(path, batch_size=8)
    assert {name: list(batch[name]) for name in batch} == {"x": [1, 2, 3], "click": [0, 1, 0]}


def test_inference_guesses_no_kind_that_is_in_doubt(text):
    path = text("click\tx\n0\t1,2\n1\t3,45\n")
    with pytest.raises(hr.DataError, match=r"list of ids.*csv\.decimal"):
        inferred(path)
    assert inferred(path, features={"x": "number"}).features["x"].maximum == 3.45
    for values in ("${}.50", "{}.12.2026"):
        rows = "".join(f"{i % 2},{values.format(i + 1)}\n" for i in range(30))
        with pytest.raises(hr.DataError, match=r'"soon" stands among'):
            inferred(text(f"click,x\n{rows}1,soon\n"))
