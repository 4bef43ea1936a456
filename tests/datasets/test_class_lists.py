from pathlib import Path

import pytest

from doorjamb import InputError
from doorjamb.datasets.class_lists import load_class_names


def parse_class_list(text, expected_count=None):
    Path("classes.txt").write_text(text, "utf-8", newline="")
    return load_class_names("classes.txt", expected_count)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffcat\r\n\r\ndog, grey \r\nhen\r\n",
        "Animals\n\nlabel\ncat\ndog, grey\nhen",
        "```\n0E+00;cat\n1E+00;dog, grey\n2E+00;hen\n```",
        "name\ncat\ndog, grey\nhen\n",
        '# animals\nClass Name,\n"cat",\n"dog, grey",\nhen,\n,\n',
        'ClassId,Name\n0,cat\n1,"dog, grey"\n2,hen\n',
        "ClassId,Name\n0,cat\n,\n1,dog, grey\n2,hen\n,\n",
        "sep=;\nExported;2026\n\nNo.;Label;Count\n0;cat;2\n1;dog, grey;0\n2;hen;1\n",
        ',name,id\n0,hen,2\n1,cat,0\n2,"dog, grey",1\n',
        "Nummer;Tier\n0.0;cat\n1.0;dog, grey\n2.0;hen\n",
        "name;colour\ncat;black\ndog, grey;grey\nhen;brown\n",
        "2\then\n0\tcat\n1\tdog, grey",
        "cat|0\nhen|2\ndog, grey|1",
        "0: cat\n1: dog, grey\n2: hen",
        "0 cat\n1 dog, grey\n2 hen",
        'cat,"dog, grey",hen',
    ],
)
def test_load_class_names_reads_list_dialects(text):
    assert parse_class_list(text) == ("cat", "dog, grey", "hen")


@pytest.mark.parametrize(
    "names",
    [("30", "50", "70"), ("30 km/h", "50 km/h"), ("class 1", "class 0"), ("limit: 30", "limit: 50"), ("a, b", "c, d")],
)
def test_load_class_names_keeps_names_that_resemble_rows(names):
    assert parse_class_list("\n".join(names)) == names


@pytest.mark.parametrize("text", ["0,30\n1,50\n2,70", "name,id\n70,2\n30,0\n50,1", "label\n30\n50\n70"])
def test_load_class_names_reads_numeric_names(text):
    assert parse_class_list(text) == ("30", "50", "70")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1;cat\n2;dog", "line 2.*from 0"),
        ("0,cat\n1,dog\n1,hen", "line 3.*repeated"),
        ("id,name\n0,cat\n1,\n2,hen\n3,owl", "line 3"),
        ("0,cat\n1,dog\nhen\n3,owl", "line 3"),
        ("id,name\n,cat\n1,dog\n2,hen", "line 2"),
        ("Tiere\ncat\ndog\nhen", "line 1, 'Tiere'"),
        ('"cat\ndog\nhen', "quoted name"),
        (",\n", "no class names"),
        ("ClassId,SignName\n", "no class names"),
    ],
)
def test_load_class_names_rejects_ambiguous_list(text, message):
    with pytest.raises(InputError, match=rf"model\.classes: .*{message}"):
        parse_class_list(text, expected_count=3)
