from ddp_tutorial import doctor


def test_a_healthy_machine(cli):
    code, out, _ = cli("doctor")
    assert code == 0
    for topic in ("torch", "cores", "memory", "GPUs", "backends", "host name", "1 + 2 = 3"):
        assert topic in out


def test_each_finding_has_its_fix(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(doctor, "usable_cores", lambda: 1)
    monkeypatch.setattr(doctor, "usable_memory", lambda: 2**30)
    monkeypatch.setattr(doctor, "SHARED_MEMORY", tmp_path / "none")
    monkeypatch.setattr(doctor, "sum_over_ranks", lambda: (2, "gloo"))
    code, out, _ = cli("doctor")
    lines = out.splitlines()
    flagged = [n for n, line in enumerate(lines) if line.startswith(("note", "FAIL"))]
    assert code == 1
    assert {lines[n].split()[1] for n in flagged} >= {"cores", "memory", "/dev/shm", "all-reduce"}
    assert all(lines[n + 1].strip().startswith("Fix: ") for n in flagged)
