from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from covey.core.episode import ACTION, OBSERVATION
from covey.core.errors import InputError
from covey.core.importing.episode_table import read_table


def read(tmp_path, text):
    (path := tmp_path / "log.csv").write_text(text, newline="")
    return read_table(path)


@pytest.mark.parametrize(
    "text",
    [
        "a,b,move\n1.5,2,right\n3,-4,left\n",
        '\ufeff"a", "b", "move"\r\n\r\n1.5, 2, right \r\n3,-4,left\r\n,,\r\n',
        "a;b;move\n1,5;2;right\n3;-4;left",
        "# exported\ntime\ta\tb\tmove\t\n0\t1.5\t2\tright\t\n1\t3\t-4e0\tleft\t",
        "Export of the test rig\n\nsep=;\n# a;b;empty;move\n1.5;2;;right\n#N/A;1;;left\n3;-4;;left",
        "Action,a,b\nright,1.5,2\nleft,3,-4\nleft,,7\n",
    ],
)
def test_untidy_tables_give_the_same_episode(tmp_path, text):
    dataset = read(tmp_path, text)
    (episode,) = dataset.episodes.values()
    assert episode.channels[OBSERVATION].tolist() == [[1.5, 2], [3, -4]]
    assert (episode.channels[ACTION].tolist(), dataset.classes) == ([[1], [0]], ["left", "right"])


def test_an_episode_column_groups_rows_and_numbers_are_continuous_actions(tmp_path):
    dataset = read(tmp_path, "episode,x,action_1,action_2\na,1,2,3\nb,4,5,6\na,7,8,9")
    actions = [episode.channels[ACTION].tolist() for episode in dataset.episodes.values()]
    assert (actions, dataset.classes) == ([[[2, 3], [8, 9]], [[5, 6]]], [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows of data"),
        ("1,2,left\n3,4,right", "must name the columns"),
        ("a,b\n1,2\nx,3", "line 3: column a is 'x'"),
        ("a,b\n1,2\n1,2,3", "line 3: 3 cells"),
        ("a\tb\n1,234\t1\n2.5\t1", "one decimal mark"),
        ("episode,a,b\n1,1,1\n,2,2", "line 3: it names no episode"),
        ("a\n1\n2", "a column for the state"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)


@given(st.text('ab1.,;"\n\t# e-'))
def test_any_text_is_read_or_refused(tmp_path, text):
    with suppress(InputError):
        assert read(tmp_path, "x,y\n" + text).episodes


def test_none_is_a_word_like_any_other_in_a_column_of_words(tmp_path):
    assert read(tmp_path, "a,b\n1,none\n2,left").classes == ["left", "none"]


def test_an_action_in_two_spellings_gives_a_warning(tmp_path):
    (warning,) = read(tmp_path, "a,action\n1,left\n2,LEFT\n3,right").warnings
    assert "LEFT and left as different actions" in warning
