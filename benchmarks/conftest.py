from benchmarks.harness import workloads


def pytest_report_header():
    return f"workload: {workloads.cache_workload()}"
