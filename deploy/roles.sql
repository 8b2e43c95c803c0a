-- Makes the databases and roles on PostgreSQL 15 or later. Run it once, as a superuser, with FARM_PASSWORD,
-- FARM_READER_PASSWORD and MLFLOW_PASSWORD in the environment:  psql -f roles.sql
\set ON_ERROR_STOP on
\getenv farm_password FARM_PASSWORD
\getenv reader_password FARM_READER_PASSWORD
\getenv mlflow_password MLFLOW_PASSWORD

SET log_min_error_statement = panic; -- a failed statement would be logged with its password
BEGIN;
CREATE ROLE farm LOGIN PASSWORD :'farm_password';
CREATE ROLE farm_reader LOGIN PASSWORD :'reader_password';
CREATE ROLE mlflow LOGIN PASSWORD :'mlflow_password';
COMMIT;

CREATE DATABASE farm OWNER farm;
CREATE DATABASE mlflow OWNER mlflow;
REVOKE ALL ON DATABASE farm, mlflow FROM PUBLIC;
GRANT CONNECT ON DATABASE farm TO farm_reader;

-- The first `farm tune` makes the tables, and upgrades may add more.
\connect farm
ALTER DEFAULT PRIVILEGES FOR ROLE farm GRANT SELECT ON TABLES TO farm_reader;
