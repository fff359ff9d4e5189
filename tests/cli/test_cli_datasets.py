"""SharedList and CachedDataset in ls and inspect."""

import os
import re
import signal

MIB = 2**20


def test_a_list_is_shown_with_all_its_holders_until_the_last_goes(cli, interpreter, name):
    name += ":a/b (deleted)"
    builder = interpreter(f"""
        import os, signal
        shared = shmbuf.SharedList([bytes({MIB})] * 3, {name!r})
        if not (child := os.fork()):
            signal.alarm(60)
            signal.pause()
    """)
    child = builder("answer = child")
    report = cli.json("ls", "--name", name)
    [row] = report["datasets"]
    assert (row["name"], row["type"]) == (name, "SharedList")
    assert 3 * MIB < row["size"] <= 4 * MIB
    assert report["totals"]["host"] == report["totals"]["datasets"] == row["size"]
    assert {holder["pid"] for holder in row["kept_alive_by"]} == {builder.pid, child}
    assert cli.json("inspect", child)["datasets"] == [row]
    assert re.search(rf"SharedList .* MiB .*\[{child}\]", cli("ls", "--pid", child))
    assert re.search(rf"dataset_bytes.*SharedList.* {row['size']}", cli("ls", "--prometheus"))
    builder.kill()
    [row] = cli.json("ls", "--name", name)["datasets"]
    assert [holder["pid"] for holder in row["kept_alive_by"]] == [child]
    os.kill(child, signal.SIGKILL)
    cli.until(lambda: not cli.json("ls", "--name", name)["datasets"])


def test_a_cache_counts_what_it_holds_and_not_its_budget(cli, interpreter):
    holder = interpreter(f"""
        from shmbuf._record_table import open_cache
        cache = open_cache(10, 1 << 30)
        cache.put(0, [bytes({MIB})])
    """)
    [row] = cli.json("ls", "--pid", holder.pid)["datasets"]
    assert (row["name"], row["type"]) == (None, "CachedDataset")
    assert MIB < row["size"] < 2 * MIB
