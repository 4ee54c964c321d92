path: null  # CSV, TSV, whitespace-separated text, .xlsx, .parquet, .npy or .npz
inputs: null  # a name, pattern or range such as a:c, or a list; by default all but the outputs and identifiers
outputs: null
exclude: null  # columns to ignore
outputs_path: null  # if the outputs are in a file of their own
join: null  # the run identifier of both files, or [its name in path, in the other]; found by default
transpose: false  # for a column for each run: true, or only for inputs or outputs
n_train: null  # fit on this many runs, drawn by the seed, and test on the others
gradients: null  # their columns, where the simulator gives them
gradients_path: null  # if they are in a file of their own
sheet: null  # of a workbook with several
header_row: null  # counted from 1; 0 if there is no header; found by default
decimal: null  # point or comma; found by default
encoding: utf-8-sig

# Curves and spectra. For a folder of Touchstone files, give it as the path.
index: null  # a long table's column; or for a wide one `header`, or a list of values
run: null  # a long table's column that names the runs
complex: false  # whether a long table's two outputs are one complex value's parts
conjugate: null  # whether spectra are in exp(-jwt); found for a table, and false for Touchstone files
designs: null  # a folder's table of file names and inputs; by default its designs.csv
band: null  # [low, high] in Hz, to keep of a folder's runs
