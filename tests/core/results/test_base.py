def test_result_displays_its_report_in_notebook(backdoored_run):
    frame = backdoored_run._repr_html_()
    assert frame.startswith("<iframe sandbox ") and "data:image/gif" in frame and "<img" not in frame
    assert str(backdoored_run).startswith("The agent scores") and str(backdoored_run).endswith("report.html")
