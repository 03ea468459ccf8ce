"""Nothing that a rank prints passes for news, or is lost."""

import json

from hpcload.cli.launch.news import NewsFilter, new_mark
from hpcload.comm import supervision

MARK = new_mark()


def line(monkeypatch, mark, *arguments):
    monkeypatch.setattr(supervision, "launch", lambda: {"mark": mark})
    return supervision.news(*arguments)


def filtered(*chunks):
    heard = []
    news = NewsFilter(MARK, heard.append)
    return b"".join(map(news.feed, chunks)) + news.held, heard


def test_news_is_found_wherever_the_stream_is_cut(monkeypatch):
    before = b"\x1ehpcload{}\n" + line(monkeypatch, new_mark(), "stop") + b"\xff 50%\x1e"
    after = json.dumps({"mark": MARK}).encode() + b"\n\x1e"
    stream = before + line(monkeypatch, MARK, "error", "a\nb") + after
    for cut in range(len(stream)):
        shown, heard = filtered(stream[:cut], stream[cut:])
        assert shown == before + after
        assert heard == [{"kind": "error", "text": "a\nb"}]


def test_news_with_other_output_within_it_is_not_believed(monkeypatch):
    whole = line(monkeypatch, MARK, "error", "text")
    for cut in range(1, len(whole) - 1):
        shown, heard = filtered(whole[:cut] + b"loss" + whole[cut:])
        assert b"loss" in shown and not heard


def test_news_fits_one_of_slurms_lines(monkeypatch):
    assert len(line(monkeypatch, MARK, "error", "\N{SNAKE}" * 999)) < 512


def test_a_rank_may_print_what_looks_like_news(start):
    text = '\x1ehpcload{}\n\x1ehpcload{"kind": "exit", "status": 9}\nlast\x1e'
    result = start(f"sys.stderr.write({text!r})", ("here", "-n", 1)).wait().ok()
    assert result.err == text
