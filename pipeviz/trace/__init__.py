"""What happened in a run. Plain data: nothing here imports torch or holds a tensor.

the record        trace, run, events, details, graph, cut
time              axes, timing, analysis, summary, comparison
memory            memory, saved_memory, versions
the cursor        playback, node_times
the graph         visits, guessed_calls, ordering
what if           simulation, costs, measured_costs, diagnosis/
words             wording, explanations/
files             files, file_format, consistency, layer_table, perfetto
other engines     marked/, profiles/, ranks
"""
