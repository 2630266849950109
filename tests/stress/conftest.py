def pytest_terminal_summary(terminalreporter, config):
    """What each test has counted, by `record_property`."""
    if config.option.markexpr == "stress":
        for report in terminalreporter.getreports("passed"):
            counts = ", ".join(f"{name}: {value}" for name, value in report.user_properties)
            terminalreporter.line(f"{report.head_line}  {counts}")
