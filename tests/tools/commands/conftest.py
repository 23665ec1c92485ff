import pytest


@pytest.fixture
def small_model(tmp_path):
    rows = "".join(f"t{i},{i * i * 37 + 1},{'bf16' if i % 5 == 0 else 'fp32'}\n" for i in range(40))
    (tmp_path / "model.csv").write_text("name,shape,dtype\n" + rows)
    return tmp_path / "model.csv"
