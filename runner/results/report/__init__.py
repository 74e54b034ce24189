"""The HTML report. Python gathers its data, and the scripts beside it build the page, with plotly for the charts."""
