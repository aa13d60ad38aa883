import pytest

from leakcb import LeakMonitor


@pytest.mark.parametrize(("keep", "errors", "kept"), [(1, 2, [2]), (5, 3, [1, 2, 3]), (4, 5, [1, 3, 4, 5])])
def test_the_first_snapshot_and_the_latest_are_kept(tmp_path, keep, errors, kept):
    monitor = LeakMonitor(log_dir=tmp_path, on_oom=[{"snapshot": {"keep": keep}}])
    for _ in range(errors):
        with pytest.raises(MemoryError), monitor:
            for _ in range(10):
                monitor.step()
            raise MemoryError
    assert sorted(int(path.name[:4]) for path in tmp_path.glob("rank0/snapshots/*.json")) == kept
