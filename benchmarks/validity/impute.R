# Imputes a stack of tables with R mice: Rscript impute.R SPEC.json TABLES OUT
# Both files hold doubles, column after column, categories as codes from 0. OUT holds the imputed cells only.
suppressMessages(library(mice))
args <- commandArgs(TRUE)
spec <- jsonlite::read_json(args[1])
tables <- file(args[2], "rb")
out <- file(args[3], "wb")

read_column <- function(column) {
  values <- readBin(tables, "double", spec$rows)
  values[is.nan(values)] <- NA
  if (column$levels == 0) values else factor(values, seq_len(column$levels) - 1, ordered = column$ordered)
}

methods <- sapply(spec$columns, `[[`, "method")
for (seed in spec$replicates) {
  table <- as.data.frame(lapply(spec$columns, read_column))
  roles <- make.predictorMatrix(table)
  if ("g" %in% names(table)) {
    # The class, and the group mean of x with its fixed or random slope.
    table$g <- as.integer(table$g) + 1L
    roles["y", c("g", "x")] <- c(-2, if (spec$slope) 4 else 3)
  }
  fit <- suppressWarnings(mice(table, spec$m, methods, roles, maxit = spec$sweeps, seed = seed, printFlag = FALSE))
  for (i in seq_len(spec$m)) for (name in names(methods)[methods != ""]) {
    values <- fit$imp[[name]][[i]]
    writeBin(as.double(if (is.factor(values)) as.character(values) else values), out)
  }
}
close(out)
