from sim import cache
from sim.spec import RunSpec


def test_record_name_changes_only_with_library_source(tmp_path, monkeypatch):
    def get_record_name():
        return cache.RunCache(tmp_path).get_record_name("run", RunSpec(), {})

    source_path = tmp_path / "stub_package/__init__.py"
    source_path.parent.mkdir()
    source_path.write_text("step = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(cache, "PACKAGES", ["stub_package"])
    original_name = get_record_name()
    assert get_record_name() == original_name
    source_path.write_text("step = 2")
    assert get_record_name() != original_name
