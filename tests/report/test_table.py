from bus_seg.report.table import Interval, MeanSd, PValue, Table

MARKUP = "<b>a_b</b> & $x^2$ | 5%"


def test_text_is_escaped_in_latex_and_markdown():
    table = Table("t", "", "", [{"Model": MARKUP, "Dice": MeanSd(0.5, 0.25)}])
    latex = r"\textless{}b\textgreater{}a\_b\textless{}/b\textgreater{} \& \$x\textasciicircum{}2\$ \textbar{} 5\%"
    assert latex + r" & 0.500 $\pm$ 0.250 \\" in table.to_latex()
    assert table.to_markdown().splitlines()[2] == r"| \<b\>a\_b\</b\> \& \$x^2\$ \| 5% | 0.500 ± 0.250 |"


def test_csv_has_a_column_for_each_number_and_keeps_csv_only_columns():
    row = {"Dice": MeanSd(0.5, 0.25), "CI": Interval(0.1, 0.9), "p": PValue(1e-9), "path": "=x"}
    table = Table("t", "", "", [row], csv_only_columns=("path",))
    assert table.encode_files()["tables/t.csv"] == b"Dice,Dice SD,CI low,CI high,p,path\n0.5,0.25,0.1,0.9,1e-09,'=x\n"
    assert table.formatted_rows == [{"Dice": "0.500 ± 0.250", "CI": "0.100 to 0.900", "p": "<0.001"}]
